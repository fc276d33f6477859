"""The trivial baseline: what a client scores if it ignores the inputs."""

import numpy as np

from task.common import Tensor
from task.objectives import Objective
from task.objectives.tallies import Tally
from task.objectives.tallies.labels import LabelTally

RULES = {
    "classes": "always giving each client's commonest class",
    "multi-label": "always giving each client's commoner answer for each label",
    "regression": "always giving each client's mean",
    "survival": "giving every sample the same risk",
}
SHARED_RULES = {
    name: rule.replace("each client's", "the federation's") for name, rule in RULES.items()
}


def baseline_tally(objective: Objective, train: Tensor, test: Tensor, like: Tally) -> Tally | None:
    """Score the best constant for the `train` targets on `test`. `like` is the model's tally."""
    if objective.tally is None or objective.name not in RULES or not len(train):
        return None
    if objective.name == "survival":
        outputs = np.zeros(1)
    elif not isinstance(like, LabelTally):
        outputs = np.full(1, train.mean(dtype=np.float64))
    elif like.kind == "classes":
        # Half a sample more in each class keeps the logits finite.
        counts = np.bincount(train.ravel().clip(0).astype(np.int64), minlength=like.size)[
            : like.size
        ]
        outputs = np.log(counts + 0.5)
    else:
        counts = np.count_nonzero(train.reshape(len(train), -1), axis=0)
        outputs = np.log((counts + 0.5) / (len(train) - counts + 0.5))
    return objective.tally(np.tile(outputs, (len(test), 1)), test)
