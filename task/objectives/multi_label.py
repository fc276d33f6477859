"""Multi-label classification: the model's outputs are the log-odds of each label."""

from __future__ import annotations

from typing import TYPE_CHECKING

from task.common import Tensor
from task.data.spec import MAX_CLASSES
from task.objectives.shapes import finite_table, paired
from task.objectives.tallies.labels import LabelTally

if TYPE_CHECKING:
    import torch


def binary_cross_entropy(
    outputs: torch.Tensor, targets: torch.Tensor, weight: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the logistic loss, as the mean over samples and labels.

    `weight` is PyTorch's `pos_weight`: what a sample counts for in each label that it has.
    """
    from torch.nn import functional

    return functional.binary_cross_entropy_with_logits(*paired(outputs, targets), pos_weight=weight)


def labels_correct(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each sample's share of labels that are rightly given or withheld."""
    outputs, targets = paired(outputs, targets)
    return ((outputs > 0) == (targets > 0.5)).float().mean(dim=1)


def tally(outputs: Tensor, targets: Tensor, positive: int | None = None) -> LabelTally | None:
    """Count the predictions, if each target is 0 or 1 and the outputs are finite."""
    logits, marks = finite_table(outputs), finite_table(targets)
    if logits is None or marks is None or logits.shape != marks.shape:
        return None
    truth = marks == 1
    if logits.shape[1] > MAX_CLASSES or (marks != truth).any():
        return None
    return LabelTally.of_labels(logits, truth, positive)
