"""Bins that all clients share, and their merging into bins of several people for a plot."""

from dataclasses import dataclass

import numpy as np

from task.common import Tensor

FEWEST_PEOPLE = 5
"""In any bin of a plot."""
PERSON = 2**12
"""People are counted in such parts, because a person with several rows spans several bins."""


@dataclass(frozen=True)
class Grid:
    """Bins of equal width in asinh(value), from -`limit` to `limit`. The outermost are open."""

    bins: int
    limit: float

    def index(self, values: Tensor) -> Tensor:
        scaled = np.arcsinh(values, dtype=np.float64) * (self.bins / (2 * self.limit))
        places: Tensor = np.clip(np.floor(scaled) + self.bins // 2, 0, self.bins - 1)
        return places.astype(np.int64)

    def value_at(self, places: Tensor) -> Tensor:
        """Bin i lies between the places i and i + 1."""
        values: Tensor = np.sinh((places - self.bins // 2) * (2 * self.limit / self.bins))
        return values


def count(places: Tensor, bins: int, weights: Tensor | None = None) -> Tensor:
    """Return the number of rows in each bin, or the rounded sum of their `weights`."""
    counts = np.bincount(places, weights, bins)
    return counts if weights is None else np.rint(counts).astype(np.int64)


def count_people(places: Tensor, bins: int, people: Tensor | None) -> Tensor:
    return count(places, bins) * PERSON if people is None else count(places, bins, people * PERSON)


def merge(people: Tensor, most: int) -> Tensor:
    """Return where each run of neighbouring bins starts, so that each holds `FEWEST_PEOPLE`.

    There are `most` runs at most, and none if all the bins together hold too few people.
    """
    running = people.cumsum(dtype=np.float64)
    fewest = max(FEWEST_PEOPLE * PERSON, running[-1] / most)
    starts, start, before = [], 0, 0.0
    while running[-1] - before >= fewest:  # What is left over joins the last run.
        starts.append(start)
        end = min(int(running.searchsorted(before + fewest)), len(running) - 1)
        start, before = end + 1, running[end]
    return np.array(starts, np.int64)
