"""Autograd that keeps a large linear layer's gradient as two factors.

A CPU is slow to write such a gradient out, and SGD can add it to the weights without that.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from task.training.autograd import Autograd
from task.training.gradients import Derivatives, Gradient, Outer

_SMALLEST_FACTORED = 1 << 16


class FactoredAutograd(Autograd):
    def __init__(self, model: nn.Module, plain: Autograd) -> None:
        super().__init__(plain.forward, plain.loss, plain.parameters)
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._calls: list[tuple[str, torch.Tensor, GradientEdge]] = []
        self._forwards = {
            layer: partial(self._linear, names[id(layer.weight)], layer)
            for layer in model.modules()
            if type(layer) is nn.Linear
            and {id(layer.weight), id(layer.bias)} <= names.keys()
            and layer.weight.numel() >= _SMALLEST_FACTORED
        }

    def __call__(self, targets: torch.Tensor, *inputs: torch.Tensor) -> Derivatives:
        self._calls = []
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            return super().__call__(targets, *inputs)
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]

    def gradients(self, loss: torch.Tensor, sources: Mapping[Any, Any]) -> dict[Any, Gradient]:
        edges = {call: edge for call, (_, _, edge) in enumerate(self._calls)}
        gradients = super().gradients(loss, {**sources, **edges})
        for call, (name, inputs, _) in enumerate(self._calls):
            if call in gradients:
                part: Gradient = Outer(gradients.pop(call).to_dense().t(), inputs)
                if name in gradients:  # The weight is tied, or its layer was called twice.
                    part = part.to_dense() + gradients[name].to_dense()
                gradients[name] = part
        return gradients

    def _linear(self, name: str, layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
        if input.dim() != 2:
            return nn.Linear.forward(layer, input)
        outputs = functional.linear(input, layer.weight.detach(), layer.bias)
        # An edge still names these outputs after an in-place operation has changed them.
        self._calls.append((name, input.detach(), get_gradient_edge(outputs)))
        return outputs
