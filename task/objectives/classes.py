"""Classification: the model's outputs are one logit per class.

A model for two classes may have one output instead, which is the log-odds of the second class.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from task.common import Tensor
from task.data.spec import MAX_CLASSES
from task.objectives.shapes import finite_table, paired
from task.objectives.tallies.labels import LabelTally

if TYPE_CHECKING:
    import torch


def cross_entropy(
    outputs: torch.Tensor, targets: torch.Tensor, weight: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the mean of -log softmax(outputs)[target]. Labels may have the shape (n, 1).

    With a `weight` for each class, the mean is weighted as PyTorch does it.
    """
    from torch.nn import functional

    outputs, targets = _two_columns_for_one(outputs, targets)
    if targets.dim() == outputs.dim() and not targets.is_floating_point():
        targets = targets.squeeze(1)
    return functional.cross_entropy(outputs, targets, weight)


def top1_correct(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each sample's share of labels that the largest output gets right."""
    outputs, targets = _two_columns_for_one(outputs, targets)
    if targets.dim() == outputs.dim():  # A column of labels, or a probability for each class.
        targets = targets.squeeze(1) if targets.shape[1] == 1 else targets.argmax(dim=1)
    hits = outputs.argmax(dim=1) == targets
    return hits if hits.dim() == 1 else hits.flatten(1).float().mean(dim=1)


def tally(outputs: Tensor, targets: Tensor, positive: int | None = None) -> LabelTally | None:
    """Count the predictions, if each sample has one label and its outputs are finite."""
    logits, column = finite_table(outputs), finite_table(targets)
    if logits is None or column is None or column.shape != (len(logits), 1):
        return None
    logits, labels = class_logits(logits), column[:, 0]
    size = logits.shape[1]
    if size > MAX_CLASSES or labels.min() < 0 or max(labels.max(), positive or 0) >= size:
        return None
    if labels.dtype.kind == "f" and (labels % 1).any():
        return None
    if positive is None and size == 2:
        positive = 1
    return LabelTally.of_classes(logits, labels.astype(np.int64), positive)


def class_logits(outputs: Tensor) -> Tensor:
    """Return a logit for each class, also for a model with one output."""
    logits = outputs.reshape(len(outputs), 1) if outputs.ndim == 1 else outputs
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def predict_classes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's likeliest class, and that class's probability."""
    logits = class_logits(logits)
    probability = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    return logits.argmax(axis=1), probability


def _two_columns_for_one(
    outputs: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the first class the logit 0, which makes cross-entropy the logistic loss."""
    if outputs.dim() > 1 and outputs.shape[1:] != (1,):
        return outputs, targets
    import torch

    logits, shares = paired(outputs, targets)
    if targets.is_floating_point():
        targets = torch.cat([1 - shares, shares], dim=1)
    else:
        targets = targets.reshape(-1).long()
    return torch.cat([torch.zeros_like(logits), logits], dim=1), targets
