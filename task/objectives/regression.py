"""Regression: the model's one output is the standardised target."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from task.common import Tensor
from task.metrics.regression import Regression
from task.objectives.shapes import paired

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


def metric(
    outputs: int, targets: int, mean: float | None = None, scale: float = 1.0
) -> Regression | None:
    """Return the metric, if each sample has one output and one target."""
    return Regression(mean=mean, scale=scale) if outputs == targets == 1 else None


def in_unit(standardised: Tensor, mean: float, scale: float) -> Tensor:
    return standardised.reshape(len(standardised)).astype(np.float64) * scale + mean
