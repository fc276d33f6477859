"""Autograd for any model, with the operations that are slow on a CPU replaced.

The model's own `forward` runs on every step, so nothing is assumed about what it does. Its calls
into torch are intercepted. A large linear layer's gradient stays two factors, which SGD adds to the
weights without storing their product. `small_maps` does the same for large convolutions of small
maps, and `fusion` takes the small convolutions and max-pooling.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, disable_saved_tensors_hooks, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from task.training.fast.fusion import ConvPoolFuser
from task.training.fast.manual_backward import SMALLEST_FACTORED
from task.training.fast.recognition import is_torch_layer
from task.training.fast.small_maps import ConvolutionByTaps, TapGradient, geometry_if_small
from task.training.loop import Autograd, BatchGradients
from task.training.optimizers import FactoredGradient, Gradient

_FEWEST_DROPPED = 1 << 14
# A model that calls one of these would miss a gradient that is kept as factors, or fused away.
_GRADIENT_OBSERVERS = {
    torch.autograd.grad,
    torch.autograd.backward,
    torch.Tensor.backward,
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
}

_Factoring = Callable[[torch.Tensor, torch.Tensor], FactoredGradient]
"""Makes a weight's gradient from that of its layer's outputs, and the layer's inputs."""


class _LayerCall(NamedTuple):
    """A call of a large layer. Autograd finds the gradient of its outputs at `edge`."""

    weight_name: str
    inputs: torch.Tensor
    inputs_version: int
    edge: GradientEdge
    factoring: _Factoring


class _Interceptor(TorchFunctionMode):
    """Sees each call that the model makes into torch.

    Attributes:
        is_sound: Whether the step still gives what plain PyTorch would.
        factored: The calls of the layers whose gradients stay factors.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], fuser: ConvPoolFuser | None) -> None:
        super().__init__()
        self.fuser, self.is_sound = fuser, True
        self.factored: list[_LayerCall] = []
        self.trained = {id(parameter): name for name, parameter in parameters.items()}

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.is_sound &= function not in _GRADIENT_OBSERVERS
        kwargs = kwargs or {}
        if function is functional.linear and len(args) == 3 and self._can_factor_linear(*args):
            inputs, weight, bias = args
            layer, form = self._linear_layer(inputs, weight, bias)
            outputs = layer(inputs, weight.detach(), bias)
            return self._record(inputs, weight, outputs, lambda d, x: form(d.t(), x))
        if geometry := geometry_if_small(function, args):
            inputs, weight, bias = args[:3]
            function, args = ConvolutionByTaps.apply, (inputs, weight, bias, geometry)
            if inputs.requires_grad and self._can_factor(inputs, weight):  # Or there is no edge.
                outputs = self._call(function, (inputs, weight.detach(), bias, geometry), {})
                factoring = partial(TapGradient, geometry=geometry, weight=weight)
                return self._record(inputs, weight, outputs, factoring)
        if function is functional.dropout and _has_quicker_dropout(*args, **kwargs):
            function = _dropout
        return self._call(function, args, kwargs)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self.fuser.call(function, args, kwargs) if self.fuser else function(*args, **kwargs)

    def _record(
        self, inputs: torch.Tensor, weight: torch.Tensor, outputs: Any, factoring: _Factoring
    ) -> Any:
        """Keep what the weight's gradient needs, and return the outputs."""
        # An edge still names these outputs after an in-place operation has changed them.
        name, edge = self.trained[id(weight)], get_gradient_edge(outputs)
        self.factored.append(_LayerCall(name, inputs.detach(), inputs._version, edge, factoring))
        return outputs

    def _linear_layer(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
    ) -> tuple[Callable[..., torch.Tensor], type[FactoredGradient]]:
        """Return a layer's function, and the form of its weight's gradient.

        Only a model that has loaded Numba for its convolutions gets the compiled ones.
        """
        if self.fuser and self.fuser.has_fused:
            from task.training.fast.kernels.linear import SparseFactoredGradient, SparseLinear

            if SparseLinear.can_take(inputs, weight, bias):
                return SparseLinear.apply, SparseFactoredGradient
        return functional.linear, FactoredGradient

    def _can_factor_linear(self, inputs: torch.Tensor, weight: torch.Tensor, bias: object) -> bool:
        is_large = weight.numel() >= SMALLEST_FACTORED and inputs.dim() == weight.dim() == 2
        return is_large and id(bias) in self.trained and self._can_factor(inputs, weight)

    def _can_factor(self, inputs: torch.Tensor, weight: torch.Tensor) -> bool:
        return (
            id(weight) in self.trained
            and type(inputs) is torch.Tensor
            and inputs.layout == torch.strided
            and weight.requires_grad
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cpu")
        )


class FactoredAutograd(Autograd):
    """A faster `Autograd` for the CPU, which falls back to `plain` when it has to.

    A step that cannot be done this way is undone, and `plain` repeats it and takes all later ones.
    Buffers, attributes and torch's generators are restored. Any other side effect of that one step,
    such as appending to a list, happens twice. `plain` also takes over if a step gained nothing.

    Args:
        has_maps: Whether the model convolves images, so that fusion is worth trying.
    """

    def __init__(self, model: nn.Module, plain: Autograd, *, has_maps: bool) -> None:
        super().__init__(self._forward, plain.loss, plain.parameters)
        self._plain, self._is_on = plain, True
        self._interceptor = _Interceptor(self.parameters, ConvPoolFuser() if has_maps else None)
        self._stateful = [m for m in model.modules() if m._buffers or not is_torch_layer(m)]

    def __call__(self, targets: torch.Tensor, *inputs: torch.Tensor) -> BatchGradients:
        calls = self._interceptor
        if self._is_on:
            undo, calls.factored = _snapshot(self._stateful), []
            with suppress(Exception):  # If the fault is the model's own, `plain` raises it again.
                derivatives = super().__call__(targets, *(tensor.clone() for tensor in inputs))
                if calls.is_sound:
                    self._is_on = bool(calls.factored or (calls.fuser and calls.fuser.has_helped))
                    return derivatives
            self._is_on = False
            undo()
        return self._plain(targets, *inputs)

    def gradients(self, loss: torch.Tensor, sources: Mapping[Any, Any]) -> dict[Any, Gradient]:
        calls = self._interceptor.factored
        edges = {call: each.edge for call, each in enumerate(calls)}
        gradients = super().gradients(loss, {**sources, **edges})
        for call, (name, inputs, version, _, factoring) in enumerate(calls):
            if call in gradients:
                self._interceptor.is_sound &= inputs._version == version  # Else changed in place.
                part: Gradient = factoring(gradients.pop(call).to_dense(), inputs)
                if name in gradients:  # The weight is tied, or its layer was called twice.
                    part = part.to_dense() + gradients[name].to_dense()
                gradients[name] = part
        return gradients

    def _forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        # A checkpoint would run its part again in the backward pass, and then in the plain way.
        with disable_saved_tensors_hooks("the fast path saves its own tensors"), self._interceptor:
            outputs = self._plain.forward(*inputs)
        if self._interceptor.fuser:
            self._interceptor.is_sound &= self._interceptor.fuser.finish()
        return outputs


def _has_quicker_dropout(x: torch.Tensor, p: float, training: bool, inplace: bool) -> bool:
    is_usual = type(x) is torch.Tensor and x.dtype == torch.float32 and x.is_contiguous()
    is_large = is_usual and x.numel() >= _FEWEST_DROPPED
    return is_large and training and not inplace and 0 < p < 1 and _draws_like_torch()


def _dropout(x: torch.Tensor, p: float, training: bool, inplace: bool) -> torch.Tensor:
    """Return torch's own result. Its `rand` takes half as long as its `bernoulli_`."""
    is_kept = torch.rand(x.shape, dtype=torch.float64).lt_(1 - p)
    return x * is_kept.float().div_(1 - p)


@cache
def _draws_like_torch() -> bool:
    """Some builds of torch draw their masks with MKL, which is quicker still."""
    one, other = (torch.Generator().manual_seed(0) for _ in range(2))
    drawn = torch.rand(256, dtype=torch.float64, generator=one) < 0.5
    return torch.equal(drawn, torch.empty(256).bernoulli_(0.5, generator=other).bool())


def _snapshot(modules: list[nn.Module]) -> Callable[[], None]:
    """Return a function that restores the generators, and the modules' attributes and buffers."""
    tables: list[dict[str, Any]] = [table for m in modules for table in (vars(m), m._buffers)]
    entries = [table.copy() for table in tables]
    held = [value for table in tables for value in table.values()]
    generators = [torch.default_generator, *(g for g in held if type(g) is torch.Generator)]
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
