"""A client's class shares, as a shift of its model's logits. Free of torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from task.common import RefusalError, Tensors
from task.task import is_dataset

if TYPE_CHECKING:
    from task.training.learner import Learner

_NEEDS = "shifting the logits by the class shares needs"


def log_prior(learner: Learner) -> Tensors:
    """Return log((n_c + 1) / (n + C)) less its mean over the C classes, under the last bias's name.

    The 1 keeps a class that the client has never seen possible.
    """
    head = learner.layout.head(1)
    last = next((name for name in reversed(head) if name.endswith("bias")), head[-1])
    if not last.endswith("bias") or last in learner.frozen:
        raise RefusalError(f"{_NEEDS} a last layer whose bias trains, and the model ends in {last}")
    if learner.objective.name != "classes" or is_dataset(learner.task.train):
        raise RefusalError(f"{_NEEDS} the objective classes, with its labels in an array")
    outputs = learner.model.get_parameter(last).numel()
    labels = np.array(learner.task.train[1].tolist()).reshape(-1)
    counts = (labels == np.arange(max(outputs, 2))[:, None]).sum(axis=1)
    if counts.sum() != learner.samples:
        raise RefusalError(f"{_NEEDS} one label for each sample, and an entry of {last} for each")
    logs = np.log(counts + 1)
    # One output is the log-odds of the second class.
    return {last: np.diff(logs) if outputs == 1 else logs - logs.mean()}
