"""A model's structure by name: its parameters, buffers, blocks and head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from task.common import RefusalError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Layout:
    positions: dict[str, int]
    """Each parameter's place among the distinct tensors. Tied parameters share one."""
    buffers: tuple[str, ...]
    own_blocks: tuple[str, ...] = ()
    """The modules that the model names as its blocks, in the attribute `novalayer_blocks`."""
    of_batch_norm: tuple[str, ...] = ()
    """The parameters and buffers of the BatchNorm layers, whatever those are called."""

    @classmethod
    def of(cls, model: nn.Module) -> Layout:
        from torch.nn.modules.batchnorm import _BatchNorm  # It has no public name.

        place = {id(parameter): j for j, parameter in enumerate(model.parameters())}
        state = model.state_dict(keep_vars=True)
        positions = {name: place[id(t)] for name, t in state.items() if id(t) in place}
        buffers = tuple(name for name in state if name not in positions)
        modules = model.named_modules(remove_duplicate=False)
        norms = {name for name, module in modules if isinstance(module, _BatchNorm)}
        of_norms = tuple(name for name in state if name.rpartition(".")[0] in norms)
        return cls(positions, buffers, tuple(getattr(model, "novalayer_blocks", ())), of_norms)

    @property
    def layers(self) -> list[str]:
        """The modules that own parameters, in order. The model itself is named ""."""
        return list(dict.fromkeys(name.rpartition(".")[0] for name in self.positions))

    def head(self, layers: int) -> list[str]:
        """Return the parameters of the last `layers` layers, under every name they have."""
        if layers > len(self.layers):
            raise RefusalError(
                f"the head is to have {layers} layers, but only {len(self.layers)} of the "
                "model's modules own parameters"
            )
        last = self.layers[-layers:]
        places = {j for name, j in self.positions.items() if name.rpartition(".")[0] in last}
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
