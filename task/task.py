"""The public `Task`: everything that one client needs in order to learn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from task.common import DataError, Tensor
from task.data.splits import hold_out
from task.objectives import Measure
from task.objectives.classes import cross_entropy, top1_correct

if TYPE_CHECKING:
    import torch


Samples = tuple["Tensor | torch.Tensor", "Tensor | torch.Tensor"]


@dataclass(frozen=True, eq=False)
class Task:
    """One client's model, data, loss and scoring. The defaults are for classification.

    Attributes:
        model: Builds the model. Its weights come from the server, and floating-point data is
            converted to its dtype.
        train: `(inputs, targets)`, as NumPy arrays or tensors with one row per sample.
        test: Held-out samples in the same form. Without them the client is not scored.
        loss: Maps `(outputs, targets)` to the batch's mean loss.
        score: Maps `(outputs, targets)` to one value in [0, 1] per sample, whose mean is
            reported as accuracy. `None` reports the loss alone.
        augment: Changes each batch of training inputs, with torch's generator for its randomness.
    """

    model: Callable[[], torch.nn.Module]
    train: Samples
    test: Samples | None = None
    _: KW_ONLY
    loss: Measure = cross_entropy
    score: Measure | None = top1_correct
    augment: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        for name, samples in (("train", self.train), ("test", self.test)):
            if samples is None:
                continue
            if not isinstance(samples, tuple | list) or len(samples) != 2:
                raise DataError(f"Task.{name} must be a pair (inputs, targets) of arrays.")
            inputs, targets = map(len, samples)
            if inputs != targets:
                raise DataError(f"Task.{name} has {inputs} inputs but {targets} targets.")


def for_validation(task: Task, fraction: float, rng: np.random.Generator) -> Task:
    """Set a share of the training samples aside, to be scored in place of the test samples."""
    inputs, targets = task.train
    train, held_out = map(np.sort, hold_out(rng.permutation(len(targets)), fraction))
    return replace(
        task, train=(inputs[train], targets[train]), test=(inputs[held_out], targets[held_out])
    )
