"""A model's structure by name: its parameters, buffers, layers, blocks and head.

Importing this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from task.common import RefusalError

if TYPE_CHECKING:
    from torch import nn

    from task.task import Task

_FORMAT_1 = "_novalayer_format_1"


@dataclass(frozen=True)
class Layout:
    """The names of a model's tensors, and how they group into layers and blocks.

    >>> from torch import nn
    >>> layout = Layout.of(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    >>> layout.layers
    ['0', '2']
    >>> layout.head(1)
    ['2.weight', '2.bias']
    """

    positions: dict[str, int]
    """Each parameter's index among the distinct tensors. Tied parameters share one."""
    buffers: tuple[str, ...]
    """The tensors of the state dict that are not parameters."""
    own_blocks: tuple[str, ...] = ()
    """The modules that the model names as its blocks, in the attribute `novalayer_blocks`."""
    of_batch_norm: tuple[str, ...] = ()
    """The parameters and buffers of the BatchNorm layers, whatever those are called."""
    composite: dict[str, str] = field(default_factory=dict)
    """The layer of each tensor that a submodule holds for it, as with `weight_norm` or LoRA."""

    @classmethod
    def of(cls, model: nn.Module) -> Layout:
        """Return the layout of `model`."""
        from torch.nn.modules.batchnorm import _BatchNorm  # It has no public name.

        place = {id(parameter): j for j, parameter in enumerate(model.parameters())}
        state = model.state_dict(keep_vars=True)
        positions = {name: place[id(t)] for name, t in state.items() if id(t) in place}
        buffers = tuple(name for name in state if name not in positions)
        modules = model.named_modules(remove_duplicate=False)
        norms = {name for name, module in modules if isinstance(module, _BatchNorm)}
        of_norms = tuple(name for name in state if name.rpartition(".")[0] in norms)
        blocks = tuple(getattr(model, "novalayer_blocks", ()))
        composite = {} if has_format_1_rules(model) else _composite_layers(model)
        return cls(positions, buffers, blocks, of_norms, composite)

    def layer_of(self, name: str) -> str:
        """Return the name of the layer that a parameter or buffer belongs to."""
        return self.composite.get(name, name.rpartition(".")[0])

    @property
    def layers(self) -> list[str]:
        """The modules that own parameters, in order. The model itself is named ""."""
        return list(dict.fromkeys(map(self.layer_of, self.positions)))

    def head(self, layers: int) -> list[str]:
        """Return the parameters of the last `layers` layers, under every name they have."""
        if layers > len(self.layers):
            raise RefusalError(
                f"the head is to have {layers} layers, but only {len(self.layers)} of the "
                "model's modules own parameters"
            )
        last = self.layers[-layers:]
        places = {j for name, j in self.positions.items() if self.layer_of(name) in last}
        return [name for name, j in self.positions.items() if j in places]

    def blocks(self, modules: Sequence[str] = ()) -> dict[str, list[str]]:
        """Group the parameters under `modules`, the model's own blocks or its top-level children.

        Parameters that the model owns directly form a block named "". A tied parameter
        belongs to the block where it first appears.
        """
        modules = modules or self.own_blocks
        first_names = {j: name for name, j in reversed(self.positions.items())}
        blocks: dict[str, list[str]] = {module: [] for module in modules}
        for _, name in sorted(first_names.items()):
            if modules:
                owners = [module for module in modules if f"{name}.".startswith(f"{module}.")]
                if not owners:
                    raise RefusalError(f"the parameter {name} is in none of the blocks given")
                block = max(owners, key=len)
            else:
                block = name.partition(".")[0] if "." in name else ""
            blocks.setdefault(block, []).append(name)
        for block, names in blocks.items():
            if not names:
                raise RefusalError(f"the model has no module {block} with parameters of its own")
        return blocks


def _composite_layers(model: nn.Module) -> dict[str, str]:
    from torch.nn.utils.parametrize import is_parametrized

    layers: dict[str, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):  # The outer ones come first.
        prefix = f"{name}." if name else ""
        if hasattr(module, "base_layer"):  # peft wraps a layer and its adapters in one module.
            layers = dict.fromkeys(module.state_dict(prefix=prefix), name) | layers
        elif is_parametrized(module):
            inner = module.get_submodule("parametrizations")
            own = inner.state_dict(prefix=f"{prefix}parametrizations.")
            layers = dict.fromkeys(own, name) | layers
    return layers


def has_format_1_rules(model: nn.Module) -> bool:
    """Tell whether the model is from `with_format_1_rules`."""
    return _FORMAT_1 in vars(model)


def with_format_1_rules(task: Task) -> Task:
    """Return `task` with a model that trains by the rules that a run in format 1 began with.

    Each submodule counts as a layer of its own, and a head is fitted with BatchNorm in eval mode.
    """

    def build() -> nn.Module:
        model = task.model()
        vars(model)[_FORMAT_1] = True
        return model

    return replace(task, model=build)
