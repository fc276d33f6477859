"""The pairs behind Harrell's C-index, and the events in each band of predicted risk."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from task.common import Tensor
from task.objectives.tallies.bands import LARGEST_VALUE, Bands
from task.objectives.tallies.base import BaseTally, Cells, Metrics, require

_BANDS = 10


class ConcordanceTally(BaseTally):
    """A pair is comparable if one sample is known to have outlived the other's event."""

    kind: Literal["survival"] = "survival"
    comparable: int = Field(ge=0)
    concordant: int = Field(ge=0)
    """The comparable pairs in which the earlier event has the higher risk."""
    tied: int = Field(ge=0)
    """The comparable pairs with equal risks, which count a half."""
    bands: Bands | None = None
    cells: Cells | None = None
    """For each band of risk, the censored samples and then the events."""

    @classmethod
    def of(cls, risks: Tensor, times: Tensor, events: Tensor) -> Self | None:
        risks = risks.astype(np.float64)
        if np.abs(risks).max() > LARGEST_VALUE:
            return None
        # A sample that is censored at the time of an event has outlived it.
        exits = 2 * np.unique(times, return_inverse=True)[1] + ~events
        order = exits.argsort()
        exits, ranks = exits[order], np.unique(risks, return_inverse=True)[1][order]
        is_event = events[order]
        starts = exits.searchsorted(exits[is_event], "right")
        lower, equal = _count_after(ranks, starts, ranks[is_event])
        bands = Bands.around(risks, _BANDS)
        return cls(
            samples=len(risks),
            comparable=int((len(risks) - starts).sum()),
            concordant=lower,
            tied=equal,
            bands=bands,
            cells=Cells.of(np.bincount(2 * bands.index(risks) + events)),
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        censored, events = 0, self.samples
        if self.bands or self.cells:
            censored, events = self._table().sum(axis=0).tolist()
        require(censored + events == self.samples, "its histogram does not hold its samples")
        most = events * censored + events * (events - 1) // 2
        require(self.concordant + self.tied <= self.comparable <= most, "it has too many pairs")
        return self

    def aggregates(self, fewest: int) -> Self:
        """With too few events it gives no pair, and so adds nothing to the pooled C-index."""
        hidden: dict[str, Any] = {"bands": None, "cells": None}
        if self.cells is None:
            return self
        if self._table()[:, 1].sum() < fewest or self.comparable < fewest:
            hidden |= {"comparable": 0, "concordant": 0, "tied": 0}
        return self.model_copy(update=hidden)

    def _table(self) -> Tensor:
        if not (self.bands and self.cells):
            raise ValueError("its histogram needs both bands and cells")
        return self.cells.dense(2 * self.bands.count).reshape(-1, 2)

    @classmethod
    def metrics(cls, tallies: Sequence[Self]) -> Metrics:
        """Only pairs within a client count: the others would need single patients' times."""
        pairs = sum(tally.comparable for tally in tallies)
        halves = sum(2 * tally.concordant + tally.tied for tally in tallies)
        return {"c_index": halves / (2 * pairs) if pairs else None}

    @classmethod
    def plots(cls, tallies: Sequence[Self]) -> dict[str, Any]:
        parts = [tally.bands for tally in tallies if tally.bands]
        if len(parts) < len(tallies):
            return {}
        bands = Bands.common(parts, _BANDS)
        table = np.zeros((bands.count, 2), np.int64)
        for tally, own in zip(tallies, parts, strict=True):
            np.add.at(table, own.within(bands), tally._table())
        samples, events = table.sum(axis=1).tolist(), table[:, 1].tolist()
        return {"risk_groups": {"edges": bands.edges(), "samples": samples, "events": events}}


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
