"""What training minimises, what scoring reports, and what a prediction is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Measure = Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"]


@dataclass(frozen=True)
class Objective:
    """A client minimises the mean of `loss` over its samples. Its `Task` chooses the objective.

    Attributes:
        loss: Maps `(outputs, targets)` to the batch's mean loss.
        score: Maps `(outputs, targets)` to one value in [0, 1] per sample, or is `None`.
    """

    loss: Measure
    score: Measure | None
