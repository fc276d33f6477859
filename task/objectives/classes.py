"""Classification: the model's outputs are one logit per class."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from task.common import Tensor

if TYPE_CHECKING:
    import torch


def cross_entropy(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean of -log softmax(outputs)[target]. Labels may have the shape (n, 1)."""
    from torch.nn import functional

    if targets.dim() == outputs.dim() and not targets.is_floating_point():
        targets = targets.squeeze(1)
    return functional.cross_entropy(outputs, targets)


def top1_correct(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each sample's share of labels that the largest output gets right."""
    if targets.dim() == outputs.dim():  # A column of labels, or a probability for each class.
        targets = targets.squeeze(1) if targets.shape[1] == 1 else targets.argmax(dim=1)
    hits = outputs.argmax(dim=1) == targets
    return hits if hits.dim() == 1 else hits.flatten(1).float().mean(dim=1)


def predict_classes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's likeliest class, and that class's probability."""
    probability = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    return logits.argmax(axis=1), probability
