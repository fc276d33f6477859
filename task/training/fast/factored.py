"""Autograd for any model, with the calls into torch that a CPU is slow at done another way.

A large linear layer's gradient stays two factors, which SGD adds to the weights without writing
it out, and `fusion` sees to convolutions and pooling. The model's own `forward` runs on every
step, so nothing is assumed about what it does.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, disable_saved_tensors_hooks, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from task.training.autograd import Autograd
from task.training.fast.fusion import Fusion
from task.training.fast.known import is_torchs
from task.training.gradients import Derivatives, Gradient, Outer

SMALLEST_FACTORED = 1 << 16
# These would miss the part of a gradient that is kept as factors.
_SEE_GRADIENTS = {
    torch.autograd.grad,
    torch.autograd.backward,
    torch.Tensor.backward,
    torch.Tensor.register_hook,
}


class _Calls(TorchFunctionMode):
    def __init__(self, parameters: Mapping[str, torch.Tensor], maps: Fusion | None) -> None:
        super().__init__()
        self.maps, self.is_sound = maps, True
        self.linear: list[tuple[str, torch.Tensor, int, GradientEdge]] = []
        self._trained = {id(parameter): name for name, parameter in parameters.items()}

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.is_sound &= function not in _SEE_GRADIENTS
        if function is functional.linear and len(args) == 3 and self._can_factor(*args):
            inputs, weight, bias = args
            outputs = functional.linear(inputs, weight.detach(), bias)
            # An edge still names these outputs after an in-place operation has changed them.
            name, edge = self._trained[id(weight)], get_gradient_edge(outputs)
            self.linear.append((name, inputs.detach(), inputs._version, edge))
            return outputs
        if self.maps:
            return self.maps.call(function, args, kwargs or {})
        return function(*args, **kwargs or {})

    def _can_factor(self, inputs: torch.Tensor, weight: torch.Tensor, bias: object) -> bool:
        return (
            weight.numel() >= SMALLEST_FACTORED
            and {id(weight), id(bias)} <= self._trained.keys()
            and inputs.dim() == weight.dim() == 2
            and type(inputs) is torch.Tensor
            and inputs.layout == torch.strided
            and weight.requires_grad
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cpu")
        )


class FactoredAutograd(Autograd):
    """A step that cannot be done this way is undone, and `plain` takes it and all later ones.

    It also takes over after a step in which there was nothing to gain.
    """

    def __init__(self, model: nn.Module, plain: Autograd, *, has_maps: bool) -> None:
        super().__init__(self._forward, plain.loss, plain.parameters)
        self._plain, self._is_on = plain, True
        self._calls = _Calls(self.parameters, Fusion() if has_maps else None)
        self._stateful = [m for m in model.modules() if m._buffers or not is_torchs(m)]

    def __call__(self, targets: torch.Tensor, *inputs: torch.Tensor) -> Derivatives:
        calls = self._calls
        if self._is_on:
            undo, calls.linear = _snapshot(self._stateful), []
            with suppress(Exception):  # If the fault is the model's own, `plain` raises it again.
                derivatives = super().__call__(targets, *(tensor.clone() for tensor in inputs))
                if calls.is_sound:
                    self._is_on = bool(calls.linear or (calls.maps and calls.maps.has_helped))
                    return derivatives
            self._is_on = False
            undo()
        return self._plain(targets, *inputs)

    def gradients(self, loss: torch.Tensor, sources: Mapping[Any, Any]) -> dict[Any, Gradient]:
        calls = self._calls.linear
        edges = {call: edge for call, (*_, edge) in enumerate(calls)}
        gradients = super().gradients(loss, {**sources, **edges})
        for call, (name, inputs, version, _) in enumerate(calls):
            if call in gradients:
                self._calls.is_sound &= inputs._version == version  # Else changed in place.
                part: Gradient = Outer(gradients.pop(call).to_dense().t(), inputs)
                if name in gradients:  # The weight is tied, or its layer was called twice.
                    part = part.to_dense() + gradients[name].to_dense()
                gradients[name] = part
        return gradients

    def _forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        # A checkpoint would run its part again in the backward pass, and then in the plain way.
        with disable_saved_tensors_hooks("the fast path saves its own tensors"), self._calls:
            outputs = self._plain.forward(*inputs)
        if self._calls.maps:
            self._calls.is_sound &= self._calls.maps.finish()
        return outputs


def _snapshot(modules: list[nn.Module]) -> Callable[[], None]:
    """Return what puts back the generators, and the modules' attributes and untrained tensors."""
    tables: list[dict[str, Any]] = [table for m in modules for table in (vars(m), m._buffers)]
    entries = [table.copy() for table in tables]
    held = [value for table in tables for value in table.values()]
    generators = [torch.default_generator, *(g for g in held if isinstance(g, torch.Generator))]
    states = [generator.get_state() for generator in generators]
    tensors = [t for m in modules for t in (*m._buffers.values(), *m._parameters.values())]
    buffers = [tensor for tensor in tensors if tensor is not None and not tensor.requires_grad]
    values = [buffer.detach().clone() for buffer in buffers]

    def undo() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for table, before in zip(tables, entries, strict=True):
            table.clear()
            table.update(before)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.data = value

    return undo
