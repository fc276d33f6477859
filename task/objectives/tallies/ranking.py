"""A client's exact AUC, and the histograms that compare its scores with other clients'.

Every client lays its log-odds on one grid of 2³² steps, even in asinh(log-odds). It then joins
2^shift steps to a bin, with a shift for each class that suits how densely its own scores lie.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from task.common import Tensor
from task.objectives.tallies.base import Checked, Packed, Share, pack, require, unpack

MAX_RANKED = 20
MAX_BINS = 4096

STEPS = 2**32
_STEPS_PER_UNIT = 2**26
# A bin is about 2^-15 of the range in which the scores lie densely.
_FINENESS = 15


def exact_aucs(scores: Tensor, truth: Tensor) -> list[float | None]:
    """Return, for each row, the share of (positive, negative) pairs in order. A tie is a half."""
    rows, columns = truth.nonzero()
    own, ranked = scores[rows, columns], np.sort(scores, axis=1)
    edges = rows.searchsorted(np.arange(len(scores) + 1)).tolist()
    aucs: list[float | None] = []
    for row, start, end in zip(ranked, edges, edges[1:], strict=False):
        positives, negatives = end - start, len(row) - (end - start)
        if not positives or not negatives:
            aucs.append(None)
            continue
        places = row.searchsorted(own[start:end]) + row.searchsorted(own[start:end], "right")
        aucs.append((int(places.sum()) - positives**2) / (2 * positives * negatives))
    return aucs


class Bins(NamedTuple):
    """The bins of all classes on one line, on which class k starts at k * 2³²."""

    rows: Tensor
    starts: Tensor
    ends: Tensor
    positives: Tensor
    negatives: Tensor


class Ranking(Checked):
    """For each of a few classes, the exact AUC and the bins that hold a sample, in order."""

    aucs: tuple[Share | None, ...] = Field(min_length=1, max_length=MAX_RANKED)
    shifts: tuple[Annotated[int, Field(ge=0, le=32)], ...] = Field(max_length=MAX_RANKED)
    sizes: tuple[Annotated[int, Field(gt=0, le=MAX_BINS)], ...] = Field(max_length=MAX_RANKED)
    starts: Packed
    positives: Packed
    negatives: Packed

    @classmethod
    def of(cls, parts: Sequence["Histograms"]) -> Self:
        aucs, shifts, sizes, starts, positives, negatives = zip(*parts, strict=True)
        return cls(
            aucs=tuple(auc for part in aucs for auc in part),
            shifts=tuple(np.concatenate(shifts).tolist()),
            sizes=tuple(np.concatenate(sizes).tolist()),
            starts=pack(np.concatenate(starts)),
            positives=pack(np.concatenate(positives)),
            negatives=pack(np.concatenate(negatives)),
        )

    def check(self, samples: int, actual: list[int]) -> None:
        """Refuse what does not describe so many `samples`, of which `actual` are in each class."""
        lengths = {len(self.aucs), len(self.shifts), len(self.sizes), len(actual)}
        require(len(lengths) == 1, "it does not rank its classes")
        is_defined = [0 < count < samples for count in actual]
        require(is_defined == [auc is not None for auc in self.aucs], "an AUC is out of place")
        bins = bins_of([self])
        is_rising = not np.count_nonzero(bins.starts[1:] < bins.ends[:-1])
        is_aligned = not np.count_nonzero(bins.starts & (bins.ends - bins.starts - 1))
        require(is_rising and is_aligned, "its bins are out of place")
        positives = np.bincount(bins.rows, bins.positives).tolist()
        negatives = np.bincount(bins.rows, bins.negatives).tolist()
        is_whole = positives == actual and negatives == [samples - count for count in actual]
        require(is_whole, "its bins do not hold its samples")


def bins_of(rankings: Sequence[Ranking]) -> Bins:
    """Unpack the bins of one client after the other's. All must rank the same classes."""
    starts = unpack(*(ranking.starts for ranking in rankings))
    positives = unpack(*(ranking.positives for ranking in rankings))
    negatives = unpack(*(ranking.negatives for ranking in rankings))
    sizes = np.array([size for ranking in rankings for size in ranking.sizes])
    lengths = {len(starts), len(positives), len(negatives), int(sizes.sum())}
    require(len(lengths) == 1, "each bin needs its counts")
    rows = (np.arange(len(sizes)) % len(rankings[0].sizes)).repeat(sizes)
    starts += rows * STEPS
    widths = np.array([1 << shift for ranking in rankings for shift in ranking.shifts])
    return Bins(rows, starts, starts + widths.repeat(sizes), positives, negatives)


class Histograms(NamedTuple):
    """A `Ranking` of some classes, before it is packed."""

    aucs: list[float | None]
    shifts: Tensor
    sizes: Tensor
    starts: Tensor
    positives: Tensor
    negatives: Tensor


def histograms(scores: Tensor, truth: Tensor) -> Histograms:
    """Bin each row of `scores`."""
    samples = scores.shape[1]
    steps = np.floor(np.arcsinh(scores) * _STEPS_PER_UNIT).astype(np.int64) + STEPS // 2
    steps = np.minimum(np.maximum(steps, 0), STEPS - 1)
    # The lowest bit keeps each sample's truth through the sort.
    marked = np.sort(2 * steps + truth, axis=1)
    steps = marked >> 1
    shifts = _shifts(steps)
    is_first = np.ones(steps.shape, bool)
    while True:
        starts = steps >> shifts[:, None] << shifts[:, None]
        np.not_equal(starts[:, 1:], starts[:, :-1], out=is_first[:, 1:])
        sizes = is_first.sum(axis=1)
        if samples <= MAX_BINS or sizes.max() <= MAX_BINS:
            break
        shifts += np.ceil(np.log2(sizes / MAX_BINS)).clip(0, 32 - shifts).astype(np.int64)
    places = is_first.ravel().cumsum() - 1
    positives = np.bincount(places, marked.ravel() & 1).astype(np.int64)
    negatives = np.bincount(places) - positives
    aucs = exact_aucs(scores, truth)
    return Histograms(aucs, shifts, sizes, starts[is_first], positives, negatives)


def _shifts(steps: Tensor) -> Tensor:
    """Go by the median gap between neighbours, which outliers and far clusters do not widen."""
    count, samples = steps.shape
    if samples == 1:
        return np.zeros(count, np.int64)
    gaps = np.sort(steps[:, 1:] - steps[:, :-1], axis=1)[:, (samples - 2) // 2]
    shifts: Tensor = np.maximum(np.frexp(gaps * samples)[1] - 1 - _FINENESS, 0).astype(np.int64)
    return shifts
