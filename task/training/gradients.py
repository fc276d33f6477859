"""Gradients in the form that is cheapest to apply: dense, as two factors, or as a few rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Outer:
    """A linear layer's gradient, `left @ right`, which a step adds without ever storing it."""

    left: torch.Tensor
    right: torch.Tensor

    def to_dense(self) -> torch.Tensor:
        return self.left @ self.right

    def add_to(self, tensor: torch.Tensor, factor: float, kept: float) -> None:
        """Make `tensor` into `kept * tensor + factor * self`."""
        tensor.addmm_(self.left, self.right, beta=kept, alpha=factor)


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


Gradient: TypeAlias = "torch.Tensor | Outer | Rows"
Derivatives = tuple["torch.Tensor", "torch.Tensor", dict[str, Gradient]]
"""A batch's outputs, its loss, and the gradient of each parameter that the loss depends on."""
Differentiate = Callable[..., Derivatives]
"""Called with a batch's targets, and then its inputs."""
