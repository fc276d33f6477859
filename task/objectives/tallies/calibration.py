"""How often a prediction came true, by tenths of its probability."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import model_validator

from task.common import Tensor
from task.objectives.tallies.base import Checked, require
from task.objectives.tallies.log_odds import blocks, sigmoid

BINS = 10


class Calibration(Checked):
    counts: tuple[int, ...]
    hits: tuple[int, ...]
    sums: tuple[float, ...]
    """Of the probabilities, to four decimals."""

    @classmethod
    def of(cls, log_odds: Tensor, came_true: Tensor) -> Self:
        table, sums = np.zeros(2 * BINS, np.int64), np.zeros(BINS)
        for rows in blocks(len(log_odds), log_odds[0].size):
            shares = sigmoid(log_odds[rows].ravel())
            bins = np.minimum(shares * BINS, BINS - 1).astype(np.int64)
            table += np.bincount(bins + BINS * came_true[rows].ravel(), minlength=2 * BINS)
            sums += np.bincount(bins, shares, BINS)
        return cls(
            counts=tuple((table[:BINS] + table[BINS:]).tolist()),
            hits=tuple(table[BINS:].tolist()),
            sums=tuple(sums.round(4).tolist()),
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        require(len(self.counts) == BINS, f"calibration has {BINS} bins")
        for count, hits, total in zip(self.counts, self.hits, self.sums, strict=True):
            require(0 <= hits <= count and 0 <= total <= count, "a bin's share is not in [0, 1]")
        return self


def calibration_curve(parts: Sequence[Calibration]) -> dict[str, list[float]]:
    """Return the bins that are not empty."""
    table = np.array([(part.counts, part.hits, part.sums) for part in parts], np.float64).sum(0)
    counts, hits, sums = table[:, table[0] > 0]
    return {
        "predicted": (sums / counts).tolist(),
        "observed": (hits / counts).tolist(),
        "counts": [int(count) for count in counts],
    }
