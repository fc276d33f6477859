"""Gradients in the form that is cheapest to apply: dense, as two factors, or as a few rows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

_SMALLEST_FACTORED = 1 << 16


@dataclass(frozen=True)
class Outer:
    """A linear layer's gradient, `left @ right`, which a step adds without ever storing it."""

    left: torch.Tensor
    right: torch.Tensor

    def to_dense(self) -> torch.Tensor:
        return self.left @ self.right


@dataclass(frozen=True)
class Rows:
    """An embedding's gradient: zero but for `values` in `rows`, which may repeat."""

    rows: torch.Tensor
    values: torch.Tensor
    shape: tuple[int, ...]

    def to_dense(self) -> torch.Tensor:
        return self.add_to(self.values.new_zeros(self.shape), 1.0)

    def add_to(self, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        return tensor.index_add_(0, self.rows, self.values * factor)


Gradient = torch.Tensor | Outer | Rows
Derivatives = tuple[torch.Tensor, torch.Tensor, dict[str, Gradient]]
"""A batch's outputs, its loss, and the gradient of each parameter that the loss depends on."""


class Autograd:
    """Called with a batch's targets and inputs, it returns the `Derivatives` of `parameters`."""

    def __init__(
        self,
        forward: Callable[..., torch.Tensor],
        loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        parameters: Mapping[str, torch.Tensor],
    ) -> None:
        self._forward, self._loss, self._parameters = forward, loss, dict(parameters)
        self._calls: list[tuple[str, torch.Tensor, GradientEdge]] = []

    def __call__(self, targets: torch.Tensor, *inputs: torch.Tensor) -> Derivatives:
        self._calls = []
        outputs = self._forward(*inputs)
        loss = self._loss(outputs, targets)
        return outputs, loss, self._gradients(loss) if loss.requires_grad else {}

    @contextmanager
    def factoring(self, model: nn.Module) -> Iterator[None]:
        """Give `Outer`s for the large linear layers. A CPU is slow to write their gradients out."""
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        layers = [
            layer
            for layer in model.modules()
            if type(layer) is nn.Linear
            and {id(layer.weight), id(layer.bias)} <= names.keys()
            and layer.weight.numel() >= _SMALLEST_FACTORED
        ]
        for layer in layers:
            vars(layer)["forward"] = partial(self._linear, names[id(layer.weight)], layer)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    def _linear(self, name: str, layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
        if input.dim() != 2:
            return nn.Linear.forward(layer, input)
        outputs = functional.linear(input, layer.weight.detach(), layer.bias)
        # An edge still names these outputs after an in-place operation has changed them.
        self._calls.append((name, input.detach(), get_gradient_edge(outputs)))
        return outputs

    def _gradients(self, loss: torch.Tensor) -> dict[str, Gradient]:
        calls = self._calls
        sources: list[Any] = [*self._parameters.values(), *(edge for _, _, edge in calls)]
        found = iter(torch.autograd.grad(loss, sources, allow_unused=True))
        gradients = {
            name: _as_rows(gradient) if gradient.is_sparse else gradient
            for name, gradient in zip(self._parameters, found, strict=False)
            if gradient is not None
        }
        for (name, inputs, _), of_outputs in zip(calls, found, strict=True):
            if of_outputs is not None:
                # The weight may be tied, or its layer called twice.
                part, other = Outer(of_outputs.t(), inputs), gradients.get(name)
                gradients[name] = part if other is None else part.to_dense() + other.to_dense()
        return gradients


def _as_rows(sparse: torch.Tensor) -> Gradient:
    if sparse.sparse_dim() != 1:
        return sparse.to_dense()
    # The public accessors would first sort the rows, and on a GPU wait for that.
    return Rows(sparse._indices()[0], sparse._values(), sparse.shape)
