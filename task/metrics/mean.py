"""The mean of a value that each row has: the loss, the accuracy, or a task's own metric."""

from typing import Literal, NamedTuple

import numpy as np

from task.common import Tensors
from task.metrics.base import LARGEST_REAL, LIMBS, Metric, Shapes, from_limbs, require, to_limbs


class Total(NamedTuple):
    """The sum of a value over the `defined` rows, which are some of all the `rows`."""

    sum: float
    defined: int
    rows: int

    @property
    def mean(self) -> float:
        return self.sum / self.defined if self.defined else float("nan")


class Mean(Metric):
    kind: Literal["mean"] = "mean"

    def shapes(self) -> Shapes:
        return {"rows": (1,), "defined": (1,), "sum": (1, LIMBS)}

    def state(self, total: Total) -> Tensors:
        value, defined = (total.sum, total.defined) if abs(total.sum) < LARGEST_REAL else (0.0, 0)
        counts = {"rows": total.rows, "defined": defined}
        return {n: np.array([c], np.int64) for n, c in counts.items()} | {"sum": to_limbs(value)}

    def total(self, state: Tensors) -> Total:
        [value] = from_limbs(state["sum"])
        return Total(float(value), int(state["defined"][0]), int(state["rows"][0]))

    def check(self, state: Tensors) -> None:
        super().check(state)
        require(0 <= state["defined"][0] <= state["rows"][0], "a mean has more values than rows")
