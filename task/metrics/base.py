"""The interface of a metric, and the fixed-point form of the real numbers in its state."""

import operator
from abc import abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from task.common import Tensor, Tensors

Metrics = dict[str, float | None]
"""Values by name. One that is not defined on the samples is `None`."""
Shapes = dict[str, tuple[int, ...]]

MOST_ROWS = 2**31
LIMBS = 10
"""A real number of any size is spread over so many entries, which add without carrying."""
LARGEST_REAL = 1e60
_SHIFTS, _MASK, _UNIT = range(0, 40 * LIMBS, 40), 2**40 - 1, 2**160


class Metric(BaseModel):
    """Says what a state's arrays are. Two states add if their metrics are equal."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the names and shapes of the arrays. `rows` counts the rows that were scored."""

    def zeros(self) -> Tensors:
        """Return the state of no samples."""
        return {name: np.zeros(shape, np.int64) for name, shape in self.shapes().items()}

    def check(self, state: Tensors) -> None:
        """Raise `ValueError` unless some samples could have this state, which a peer has sent."""
        require(0 <= state["rows"][0] < MOST_ROWS, "its number of rows is out of range")


class PredictionMetric(Metric):
    """The metrics of one objective, which compare a model's outputs with the targets.

    Attributes:
        pooled: Whether the state can compare the samples of different clients. Without that, AUC
            and R² are measured within clients.
        plotted: Whether the state also has the histograms behind the plots.
        baseline: Whether it is the state of a constant, and describes the training targets too.
    """

    pooled: bool = False
    plotted: bool = False
    baseline: bool = False

    @abstractmethod
    def state(self, outputs: Tensor, targets: Tensor, people: Tensor | None = None) -> Tensors:
        """Return one client's state, which is zero if the outputs or targets are unusable.

        `people` is the share of a person that each row stands for, and 1 by default.
        """

    @abstractmethod
    def baseline_state(self, train: Tensor, test: Tensor) -> Tensors:
        """Return the state on `test` of the constant that fits the `train` targets best."""

    @abstractmethod
    def values(self, state: Tensors) -> Metrics:
        """Return the metrics, with AUC and R² within clients."""

    def pooled_values(self, state: Tensors) -> Metrics:
        """Return those metrics that change when all the clients' samples are compared."""
        return {}

    @abstractmethod
    def shared_baseline(self, state: Tensors) -> Metrics:
        """Return the metrics of one constant for all clients, from their `baseline_state`s."""

    @abstractmethod
    def plots(self, state: Tensors) -> dict[str, Any]:
        """Return the numbers of the objective's plots, in bins of several people each."""

    @abstractmethod
    def chance_scores(self, outputs: Tensor, targets: Tensor) -> list[float]:
        """Return by how many standard errors the ranking beats chance, for each test of it."""

    def subsets(self, targets: Tensor) -> Iterator[Tensor]:
        """Yield a mask of each part of the rows, such as a class, on which a metric rests."""
        yield from ()


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def to_limbs(*values: float | Fraction) -> Tensor:
    """Return a row of `LIMBS` entries for each value, which must be within `LARGEST_REAL`."""
    rows = []
    for value in values:
        numerator, denominator = value.as_integer_ratio()
        whole = numerator * _UNIT // denominator
        rows.append([*(whole >> shift & _MASK for shift in _SHIFTS[:-1]), whole >> _SHIFTS[-1]])
    return np.array(rows, np.int64)


def from_limbs(rows: Tensor) -> list[Fraction]:
    return [Fraction(sum(map(operator.lshift, row, _SHIFTS)), _UNIT) for row in rows.tolist()]


def finite_table(values: Tensor, columns: int) -> Tensor | None:
    """Return `values` with a row per sample, or `None` if they are no such table of numbers."""
    if values.ndim not in (1, 2) or values.dtype.kind not in "biuf" or not values.size:
        return None
    table = values.reshape(len(values), -1)
    return table if table.shape[1] == columns and np.isfinite(table).all() else None
