"""MAE, RMSE and R², and the mean observed value in each band of predicted values."""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from pydantic import Field

from task.common import Tensor, Tensors
from task.metrics.base import (
    LIMBS,
    Metrics,
    PredictionMetric,
    Shapes,
    finite_table,
    from_limbs,
    require,
    to_limbs,
)
from task.metrics.bins import Grid, count, count_people, merge

_LARGEST = 1e24
_GRID = Grid(1024, limit=16)
_ONE = 2**10
"""The plot's sums are held in so many parts."""
_MOST_BANDS = 20
# The limbs round, so targets that are all equal may keep a deviation this small.
_NO_DEVIATION = 2.0**-120


class Regression(PredictionMetric):
    """Sums the errors as the model makes them, and reports them in the target's own unit.

    Attributes:
        mean, scale: The targets are (value - mean) / scale. `mean` is that of the federation's
            training samples, or `None` if the targets were not standardised.
    """

    kind: Literal["regression"] = "regression"
    mean: float | None = Field(None, ge=-1e200, le=1e200)
    scale: float = Field(1.0, gt=0, le=1e200)

    def shapes(self) -> Shapes:
        shapes: Shapes = {"rows": (1,), "errors": (2, LIMBS), "targets": (3, LIMBS)}
        shapes |= {"bands": (4, _GRID.bins)} if self.plotted else {}
        return shapes | ({"constant": (3, LIMBS)} if self.baseline else {})

    def _read(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        predicted, true = finite_table(outputs, 1), finite_table(targets, 1)
        if predicted is None or true is None or len(predicted) != len(true):
            return None
        both = np.array([predicted[:, 0], true[:, 0]], np.float64)
        return both if np.abs(both).max() < _LARGEST else None

    def state(self, outputs: Tensor, targets: Tensor, people: Tensor | None = None) -> Tensors:
        state, both = self.zeros(), self._read(outputs, targets)
        if both is None:
            return state
        (predicted, true), rows = both, both.shape[1]
        state["rows"][0] = rows
        errors = np.abs(predicted - true)
        state["errors"] = to_limbs(float(errors.sum()), float(np.square(errors).sum()))
        # Measured from one of them, equal values have a deviation of exactly 0.
        mean = Fraction(true[0] + (true - true[0]).mean())
        deviations = Fraction(np.square(true - float(mean)).sum())
        state["targets"] = to_limbs(rows * mean, rows * mean**2 + deviations, deviations)
        if self.plotted:
            # A band may hold one row, whose target must then not be exact.
            places, true_places = _GRID.index(both)
            rounded = _GRID.value_at(true_places + 0.5)
            sums = rounded * _ONE, np.abs(rounded - _GRID.value_at(places + 0.5)) * _ONE
            state["bands"][0] = count_people(places, _GRID.bins, people)
            state["bands"][1:] = [count(places, _GRID.bins, each) for each in (None, *sums)]
        return state

    def baseline_state(self, train: Tensor, test: Tensor) -> Tensors:
        total, size = float(train.sum(dtype=np.float64)), float(np.abs(test).sum(dtype=np.float64))
        if not abs(total) + size < _LARGEST:
            return self.zeros()
        state = self.state(np.full(len(test), total / max(len(train), 1)), test)
        return state | {"constant": to_limbs(len(train), total, size)}

    def shared_baseline(self, state: Tensors) -> Metrics:
        """Clients cannot measure absolute errors from a mean that only their sum gives.

        So there is an MAE only for standardised targets, whose mean is known to be 0.
        """
        trained, train_total, size = from_limbs(state["constant"])
        total, squares, _ = from_limbs(state["targets"])
        constant = train_total / trained if self.mean is None and trained else Fraction(0)
        squared = squares - 2 * constant * total + int(state["rows"][0]) * constant**2
        metrics = self._values(state, size, max(squared, Fraction(0)), self._deviations(state))
        return metrics | ({"mae": None} if self.mean is None else {})

    def check(self, state: Tensors) -> None:
        super().check(state)
        require(min(from_limbs(state["errors"])) >= 0, "a sum of errors is negative")
        require(not self.plotted or state["bands"][:2].min() >= 0, "a count is negative")

    def values(self, state: Tensors) -> Metrics:
        absolute, squared = from_limbs(state["errors"])
        return self._values(state, absolute, squared, from_limbs(state["targets"])[2])

    def pooled_values(self, state: Tensors) -> Metrics:
        absolute, squared = from_limbs(state["errors"])
        return {"r2": self._values(state, absolute, squared, self._deviations(state))["r2"]}

    def _deviations(self, state: Tensors) -> Fraction:
        """Return the squared deviations of all clients' targets from their common mean."""
        total, squares, _ = from_limbs(state["targets"])
        return squares - total**2 / int(state["rows"][0])

    def _values(
        self, state: Tensors, absolute: Fraction, squared: Fraction, deviations: Fraction
    ) -> Metrics:
        rows = int(state["rows"][0])
        return {
            "mae": float(absolute / rows) * self.scale,
            "rmse": math.sqrt(squared / rows) * self.scale,
            "r2": float(1 - squared / deviations) if deviations > _NO_DEVIATION else None,
        }

    def plots(self, state: Tensors) -> dict[str, Any]:
        people, counts, observed, errors = state["bands"]
        starts = merge(people, _MOST_BANDS)
        if not len(starts):
            return {}
        predicted = counts * _GRID.value_at(np.arange(_GRID.bins) + 0.5)
        merged = np.add.reduceat(counts, starts)
        sums = np.add.reduceat([predicted, observed / _ONE, errors / _ONE], starts, axis=1)
        means = sums / np.maximum(merged, 1) * self.scale
        means[:2] += self.mean or 0
        plot = dict(zip(("predicted", "observed", "mae"), means.tolist(), strict=True))
        return {"predicted_observed": plot | {"counts": merged.tolist()}}

    def chance_scores(self, outputs: Tensor, targets: Tensor) -> list[float]:
        """This is the normal approximation of a permutation test of the correlation."""
        both = self._read(outputs, targets)
        if both is None or not both.std(axis=1).all():
            return []
        return [float(np.corrcoef(both)[0, 1]) * math.sqrt(both.shape[1] - 1)]
