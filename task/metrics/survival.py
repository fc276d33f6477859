"""The pairs behind Harrell's C-index, and the events in each band of predicted risk."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from task.common import Tensor, Tensors
from task.metrics.base import Metrics, PredictionMetric, Shapes, finite_table, require
from task.metrics.bins import Grid, count, count_people, merge

_GRID = Grid(1024, limit=8)
_MOST_BANDS = 10


class Concordance(PredictionMetric):
    """Counts the comparable pairs, in which one sample is known to outlive the other's event.

    Only pairs within a client count: the others would need single patients' times.
    """

    kind: Literal["survival"] = "survival"

    def shapes(self) -> Shapes:
        """`pairs` has the comparable pairs, and twice those in order plus the ties."""
        return {"rows": (1,), "pairs": (2,)} | ({"bands": (3, _GRID.bins)} if self.plotted else {})

    def state(self, outputs: Tensor, targets: Tensor, people: Tensor | None = None) -> Tensors:
        state, column, table = self.zeros(), finite_table(outputs, 1), finite_table(targets, 2)
        if column is None or table is None or len(column) != len(table):
            return state
        risks, times, events = column[:, 0], table[:, 0], table[:, 1] != 0
        # A sample that is censored at the time of an event has outlived it.
        exits = 2 * np.unique(times, return_inverse=True)[1] + ~events
        order = exits.argsort()
        exits, ranks = exits[order], np.unique(risks, return_inverse=True)[1][order]
        is_event = events[order]
        starts = exits.searchsorted(exits[is_event], "right")
        lower, equal = _count_after(ranks, starts, ranks[is_event])
        state["rows"][0] = len(risks)
        state["pairs"][:] = (len(risks) - starts).sum(), 2 * lower + equal
        if self.plotted:
            places, bins = _GRID.index(risks), _GRID.bins
            counts = count(places, bins), count(places[events], bins)
            state["bands"][:] = count_people(places, bins, people), *counts
        return state

    def baseline_state(self, train: Tensor, test: Tensor) -> Tensors:
        return self.state(np.zeros(len(test)), test)

    def shared_baseline(self, state: Tensors) -> Metrics:
        return self.values(state)

    def check(self, state: Tensors) -> None:
        super().check(state)
        require(all(array.min() >= 0 for array in state.values()), "a count is negative")
        rows, (pairs, halves) = int(state["rows"][0]), state["pairs"].tolist()
        require(halves <= 2 * pairs <= rows * (rows - 1), "it has too many pairs")

    def values(self, state: Tensors) -> Metrics:
        pairs, halves = state["pairs"].tolist()
        return {"c_index": halves / (2 * pairs) if pairs else None}

    def plots(self, state: Tensors) -> dict[str, Any]:
        [used] = state["bands"][0].nonzero()
        starts = merge(state["bands"][0], _MOST_BANDS)
        if not len(starts):
            return {}
        samples, events = np.add.reduceat(state["bands"][1:], starts, axis=1).tolist()
        edges = _GRID.value_at(np.hstack([used[0], starts[1:], used[-1] + 1])).tolist()
        return {"risk_groups": {"edges": edges, "samples": samples, "events": events}}

    def chance_scores(self, outputs: Tensor, targets: Tensor) -> list[float]:
        """Under chance, the variance is about 1 / (9 · events), as for Kendall's τ."""
        c_index = self.values(self.state(outputs, targets))["c_index"]
        events = np.count_nonzero(targets[:, 1])
        return [] if c_index is None else [(c_index - 0.5) * 3 * math.sqrt(events - 1)]

    def subsets(self, targets: Tensor) -> Iterator[Tensor]:
        yield targets[:, 1] != 0


def _count_after(ranks: Tensor, starts: Tensor, limits: Tensor) -> tuple[int, int]:
    """Count the values of ranks[start:] below the limit, and equal to it, over all such pairs.

    This walks a wavelet matrix, in O(n log n). For each bit from the highest, the ranks with a 0
    move to the front in their order, and each range follows those that agree with its limit.
    """
    ends = np.full_like(starts, len(ranks))
    zeros_before = np.zeros(len(ranks) + 1, np.int64)
    lower = 0
    for bit in reversed(range(int(ranks.max()).bit_length())):
        is_zero, has_one = ranks & (1 << bit) == 0, limits & (1 << bit) != 0
        np.cumsum(is_zero, out=zeros_before[1:])
        first, last = zeros_before[starts], zeros_before[ends]
        lower += int((last - first) @ has_one)
        starts = np.where(has_one, zeros_before[-1] + starts - first, first)
        ends = np.where(has_one, zeros_before[-1] + ends - last, last)
        ranks = np.concatenate([ranks[is_zero], ranks[~is_zero]])
    return lower, int((ends - starts).sum())
