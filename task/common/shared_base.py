"""A frozen base that a process holds once, and neither copies nor hashes for each message.

Models share it through torch's copy-on-write tensors. A model that writes to one, even through
`.data` as a mean teacher does, gets memory of its own, and the others never see the change.
"""

import copy
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Protocol, TypeGuard, TypeVar

import numpy as np
import torch
from torch import nn

from task.common import log
from task.common.storage import Tensor, Tensors, bfloat16, checksum

_Fact = TypeVar("_Fact")

_CONSTANTS = (type(None), int, float, str, type, ModuleType, torch.dtype, torch.device)
_CONTAINERS = {dict, OrderedDict, list, set}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MOST_COPIED_BYTES = 1 << 29


def as_array(tensor: torch.Tensor) -> Tensor:
    """Return a NumPy view of a tensor on the CPU, also in bfloat16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy()


def as_tensor(array: Tensor) -> torch.Tensor:
    """Return a copy of an array as a tensor, also in bfloat16."""
    if isinstance(array, np.ndarray) and array.dtype.kind == "V":
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that shares the memory of `tensor` until either is written to."""
    return torch._lazy_clone(tensor.detach())


@dataclass(frozen=True)
class SharedBase:
    """The frozen parameters that one model shares with the others of its process.

    Attributes:
        arrays: The parameters by name, read-only. Every model gets the same array objects, so
            `is` tells that a tensor is unchanged.
        checksums: The results of `checksum`, which last as long as the arrays do.
        facts: The results of `once`, which all the copies of a `PlainTemplate` share.
    """

    arrays: Tensors = field(default_factory=dict)
    checksums: dict[tuple[str, ...], str] = field(default_factory=dict)
    facts: dict[object, Any] = field(default_factory=dict)

    def once(self, find: Callable[[nn.Module], _Fact], model: nn.Module) -> _Fact:
        """Return `find(model)`, computed only once for all the copies of one new model."""
        if find not in self.facts:
            self.facts[find] = find(model)
        fact: _Fact = self.facts[find]
        return fact

    def array_of(self, name: str, tensor: torch.Tensor) -> Tensor | None:
        """Return the shared array of the model's `tensor`, unless that has been written to."""
        is_shared = name in self.arrays and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
        return self.arrays[name] if is_shared else None

    def checksum(self, tensors: Mapping[str, Tensor]) -> str:
        """Return the checksum of `tensors`. Only the first such call hashes the shared ones."""
        own = {name: t for name, t in tensors.items() if t is not self.arrays.get(name)}
        if len(own) == len(tensors):
            return checksum(tensors, {})
        key = (checksum(own, {}), *sorted(tensors))
        if key not in self.checksums:
            self.checksums[key] = checksum(tensors, {})
        return self.checksums[key]


class SharingFactory(Protocol):
    """A model factory that can also build its model without copying the frozen parameters."""

    def __call__(self) -> nn.Module: ...

    def build_on_shared_base(self, device: torch.device) -> tuple[nn.Module, SharedBase]:
        """Return a new model, and the base whose memory on `device` its frozen parameters use."""


def is_sharing(build: object) -> TypeGuard[SharingFactory]:
    """Tell whether a model factory is a `SharingFactory`."""
    return hasattr(build, "build_on_shared_base")


class Template:
    """A model whose copies share the `shared` parameters, which are held once on `device`."""

    def __init__(
        self, model: nn.Module, shared: Iterable[nn.Parameter], device: torch.device
    ) -> None:
        self._model = model
        self._held: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._checksums: dict[tuple[str, ...], str] = {}
        for parameter in shared:
            # Nobody else can write to this clone, as the array needs. It is also aligned, unlike a
            # file that a library has mapped, and torch's rounding can depend on that.
            own = parameter.detach().to("cpu", copy=True)
            array = np.asarray(as_array(own), order="C")
            array.flags.writeable = False
            self._held[id(parameter)] = own.to(device), array
            parameter.data = lazy_copy(own)

    def copy(
        self, prepare: Callable[[nn.Module], nn.Module] = lambda model: model
    ) -> tuple[nn.Module, SharedBase]:
        """Return a copy of the model, and what it shares once `prepare` has frozen parts of it."""
        memo, arrays = {}, {}  # `deepcopy` takes what its memo holds as already copied.
        for parameter in self._model.parameters():
            held, array = self._held.get(id(parameter), (None, None))
            values = parameter.detach().clone() if held is None else lazy_copy(held)
            own = memo[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
            vars(own).update(vars(parameter))
            if array is not None:
                arrays[id(own)] = array
        model = prepare(copy.deepcopy(self._model, memo))
        state = model.state_dict(keep_vars=True).items()  # Adapters may have changed the names.
        frozen = {n: arrays[id(t)] for n, t in state if id(t) in arrays and not t.requires_grad}
        return model, SharedBase(frozen, self._checksums)


class PlainTemplate:
    """A model that holds only tensors, modules and constants, and so is very quick to copy."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._tensors = [*model.parameters(), *model.buffers()]
        self._containers = [
            [name for name, value in vars(module).items() if type(value) in _CONTAINERS]
            for module in self._modules
        ]
        self._base = SharedBase()

    def is_plain(self) -> bool:
        """Tell whether `copy` gives what a new build would, and the model is not very large."""
        held = (v for m in self._modules for name, v in vars(m).items() if name not in _REGISTRIES)
        tensors = self._tensors
        return (
            all(map(_is_plain, held))
            and all(type(t) in (nn.Parameter, torch.Tensor) and t.is_leaf for t in tensors)
            and not any(vars(t) or t._backward_hooks or t.layout != torch.strided for t in tensors)
            and len({t.untyped_storage().data_ptr() for t in tensors}) == len(tensors)
            and sum(tensor.nbytes for tensor in tensors) <= _MOST_COPIED_BYTES
        )

    def copy(self) -> tuple[nn.Module, SharedBase]:
        """Return a copy of the model, which shares nothing that can change."""
        copies: dict[int, Any] = {id(None): None}
        for tensor in self._tensors:
            values, trains = tensor.detach().clone(), tensor.requires_grad
            is_parameter = type(tensor) is nn.Parameter
            copies[id(tensor)] = (
                nn.Parameter(values, trains) if is_parameter else values.requires_grad_(trains)
            )
        copies |= {id(module): object.__new__(type(module)) for module in self._modules}
        for module, containers in zip(self._modules, self._containers, strict=True):
            own = vars(copies[id(module)])
            own |= vars(module)
            for name in containers:
                own[name] = own[name].copy()
            for registry in _REGISTRIES:
                for name, part in vars(module)[registry].items():
                    own[registry][name] = copies[id(part)]
        return copies[id(self._modules[0])], self._base


def _is_plain(value: Any) -> bool:
    """Tell whether `value` is a constant, or a container of constants."""
    if type(value) in _CONTAINERS:
        parts = (*value, *value.values()) if isinstance(value, dict) else value
        return all(map(_is_constant, parts))
    return _is_constant(value)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS)


class BuiltOnce:
    """Makes a `SharingFactory` of any factory, by copying a model that it has built.

    A model that cannot be copied is built anew each time.
    """

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        self.build = build
        self._template: Template | PlainTemplate | None = None
        self._builds = 0

    def __call__(self) -> nn.Module:
        return self.build()

    @property
    def only_copies(self) -> bool:
        """Whether `build_on_shared_base` will copy a model, and so draw no random numbers."""
        return self._template is not None

    def build_on_shared_base(self, device: torch.device) -> tuple[nn.Module, SharedBase]:
        """Return a new model, and the base that it shares."""
        if self._template is None:
            model = self.build()
            self._builds += 1
            if isinstance(model, nn.Module):
                self._template = self._template_of(model, device)
            if self._template is None:
                return model, SharedBase()
        return self._template.copy()

    def _template_of(
        self, model: nn.Module, device: torch.device
    ) -> Template | PlainTemplate | None:
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        if frozen and self._builds == 1:
            if not (obstacle := _obstacle_to_copying(model)):
                return Template(model, frozen, device)
            log.warning("The frozen base is built for each message: the model %s.", obstacle)
        # Not at the first build: a process that answers only one message would gain nothing.
        if not frozen and self._builds == 2 and (plain := PlainTemplate(model)).is_plain():
            return plain
        return None


def _obstacle_to_copying(model: nn.Module) -> str:
    """Say why a deep copy might behave unlike a newly built model, or return ""."""
    parameters = list(model.parameters())
    if any(type(p) is not nn.Parameter or p.is_sparse or p._backward_hooks for p in parameters):
        return "has a parameter with a hook, or of a special kind"
    memo: dict[int, Any] = {id(parameter): parameter for parameter in parameters}
    try:
        copy.deepcopy(model, memo)
    except Exception as error:  # A user's model may hold anything.
        return f"cannot be copied ({type(error).__name__})"
    parts = {id(part): part for part in gc.get_referents(*memo.values())}.values()
    if any(map(_is_bound_to_state, parts)):
        return "holds a function that refers to its parts, as a closure does"
    tensors = (t for t in parts if isinstance(t, torch.Tensor) and t.layout == torch.strided)
    places = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    if any(p.numel() and places.count(p.untyped_storage().data_ptr()) > 1 for p in parameters):
        return "has a second tensor in the memory of a parameter"
    return ""


def _is_bound_to_state(part: object) -> bool:
    """Tell whether `part` is something that `deepcopy` passes on, though it leads to state."""
    if isinstance(part, weakref.ref):
        return isinstance(part(), nn.Module)
    if not isinstance(part, FunctionType):
        return False
    bound = [*gc.get_referents(*part.__closure__ or ()), *(part.__defaults__ or ())]
    return not all(isinstance(value, _CONSTANTS) for value in bound)
