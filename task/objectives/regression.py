"""Regression: the model's one output is the standardised target."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from task.common import Tensor
from task.objectives.shapes import finite_table, paired
from task.objectives.tallies.residuals import ResidualTally

if TYPE_CHECKING:
    import torch


def squared_error(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean of (output - target)²."""
    from torch.nn import functional

    return functional.mse_loss(*paired(outputs, targets))


def closeness(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return 1 / (1 + e²) for each sample's error e: a half at one standard deviation."""
    outputs, targets = paired(outputs, targets)
    return (1 + (outputs - targets).square()).reciprocal().nan_to_num(0.0).mean(dim=1)


def tally(
    outputs: Tensor, targets: Tensor, mean: float = 0.0, scale: float = 1.0
) -> ResidualTally | None:
    """Sum the errors in the target's own unit, if each sample has one finite output and target."""
    predicted, true = finite_table(outputs), finite_table(targets)
    if predicted is None or true is None or not predicted.shape == true.shape == (len(true), 1):
        return None
    return ResidualTally.of(in_unit(predicted, mean, scale), in_unit(true, mean, scale))


def in_unit(standardised: Tensor, mean: float, scale: float) -> Tensor:
    return standardised.reshape(len(standardised)).astype(np.float64) * scale + mean
