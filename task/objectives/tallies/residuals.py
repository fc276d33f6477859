"""The sums behind MAE, RMSE and R², and a histogram of predicted against true values."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from task.common import Tensor
from task.objectives.tallies.bands import LARGEST_VALUE, Bands
from task.objectives.tallies.base import BaseTally, Cells, Metrics, finite, listed, require

_BANDS = 48

Sum = Annotated[float, Field(ge=0, le=1e220)]


class ResidualTally(BaseTally):
    """Everything is in the target's own unit."""

    kind: Literal["regression"] = "regression"
    absolute_errors: Sum
    squared_errors: Sum
    mean: float = Field(ge=-2 * LARGEST_VALUE, le=2 * LARGEST_VALUE)
    squared_deviations: Sum
    """Of the true values from their `mean`."""
    bands: Bands | None = None
    cells: Cells | None = None
    """Rows are the bands of true values, and columns those of predicted ones."""

    @classmethod
    def of(cls, predicted: Tensor, true: Tensor) -> Self | None:
        both = np.stack([true, predicted])
        if np.abs(both).max() > LARGEST_VALUE:
            return None
        bands = Bands.around(both, _BANDS)
        rows, columns = bands.index(both)
        # Measured from one of them, equal values have a deviation of exactly 0.
        mean = true[0] + (true - true[0]).mean()
        return cls(
            samples=len(true),
            absolute_errors=float(np.abs(predicted - true).sum()),
            squared_errors=float(np.square(predicted - true).sum()),
            mean=float(mean),
            squared_deviations=float(np.square(true - mean).sum()),
            bands=bands,
            cells=Cells.of(np.bincount(rows * bands.count + columns)),
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.bands or self.cells:
            require(self._square().sum() == self.samples, "its histogram does not hold its samples")
        mae, rmse = self.absolute_errors / self.samples, (self.squared_errors / self.samples) ** 0.5
        require(mae <= rmse * 1.001 + 1 / LARGEST_VALUE, "its MAE exceeds its RMSE")
        return self

    def aggregates(self, fewest: int) -> Self:
        return self.model_copy(update={"bands": None, "cells": None})

    def _square(self) -> Tensor:
        if not (self.bands and self.cells):
            raise ValueError("its histogram needs both bands and cells")
        return self.cells.dense(self.bands.count**2).reshape(self.bands.count, -1)

    @classmethod
    def metrics(cls, tallies: Sequence[Self]) -> Metrics:
        samples = sum(tally.samples for tally in tallies)
        origin = tallies[0].mean
        mean = origin + sum(t.samples * (t.mean - origin) for t in tallies) / samples
        deviations = sum(t.squared_deviations + t.samples * (t.mean - mean) ** 2 for t in tallies)
        squared = sum(tally.squared_errors for tally in tallies)
        return {
            "mae": sum(tally.absolute_errors for tally in tallies) / samples,
            "rmse": math.sqrt(squared / samples),
            "r2": finite(1 - squared / deviations) if deviations else None,
        }

    @classmethod
    def plots(cls, tallies: Sequence[Self]) -> dict[str, Any]:
        parts = [tally.bands for tally in tallies if tally.bands]
        if len(parts) < len(tallies):
            return {}
        bands = Bands.common(parts, _BANDS)
        square = np.zeros((bands.count, bands.count), np.int64)
        for tally, own in zip(tallies, parts, strict=True):
            places = own.within(bands)
            np.add.at(square, (places[:, None], places), tally._square())
        return {"predicted_true": {"edges": bands.edges(), "cells": listed(square)}}
