"""A tally as whole numbers in a fixed layout, whose sum over the clients is a tally again."""

from fractions import Fraction
from typing import Literal

import numpy as np
from pydantic import Field

from task.common import Tensor
from task.data.spec import MAX_CLASSES
from task.objectives.tallies import Tally
from task.objectives.tallies.base import Cells, Checked, require
from task.objectives.tallies.calibration import BINS, Calibration
from task.objectives.tallies.concordance import ConcordanceTally
from task.objectives.tallies.labels import LabelTally, cell_count
from task.objectives.tallies.means import MAX_METRICS, MeanTally, Name, RateTally
from task.objectives.tallies.ranking import (
    MAX_BINS,
    MAX_RANKED,
    STEPS,
    Histograms,
    Ranking,
    bins_of,
)
from task.objectives.tallies.residuals import ResidualTally

# A figure in the target's own unit can have any size, so it is spread over several entries.
_LIMBS, _LIMB_BITS, _UNIT = 10, 40, 2**128
# All the clients use these bins: 1/256 of asinh(log-odds) wide, around 0.
_SHIFT = 18
_FIRST_STEP = STEPS // 2 - (MAX_BINS << _SHIFT) // 2


class Form(Checked):
    """What fixes a tally's layout. It does not depend on the samples."""

    kind: Literal["classes", "multi-label", "regression", "survival", "means", "rates"]
    of: Literal["classes", "multi-label"] = "classes"
    size: int = Field(1, gt=0, le=MAX_CLASSES)
    positive: int | None = None
    names: tuple[Name, ...] = Field((), max_length=MAX_METRICS)


class Writer:
    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    @property
    def vector(self) -> Tensor:
        return np.concatenate(self._parts)

    def counts(self, *values: object) -> None:
        self._parts += [np.asarray(value, np.int64).reshape(-1) for value in values]

    def figures(self, *values: float | Fraction) -> None:
        for value in values:
            rest = round(Fraction(value) * _UNIT)
            require(abs(rest) < 1 << _LIMBS * _LIMB_BITS, "a score is too large for a secure sum")
            for _ in range(_LIMBS - 1):
                rest, limb = divmod(rest, 1 << _LIMB_BITS)
                self.counts(limb)
            self.counts(rest)

    def mean(self, value: float | None, samples: int) -> None:
        is_defined = value is not None and bool(np.isfinite(value))
        self.counts(samples * is_defined)
        self.figures(Fraction(value) * samples if is_defined and value else 0)

    def tally(self, tally: Tally) -> Form:
        if isinstance(tally, LabelTally):
            self._labels(tally)
            return Form(kind=tally.kind, size=tally.size, positive=tally.positive)
        if isinstance(tally, ResidualTally):
            total = tally.samples * Fraction(tally.mean)
            squares = Fraction(tally.squared_deviations) + total**2 / tally.samples
            self.figures(tally.absolute_errors, tally.squared_errors, total, squares)
        elif isinstance(tally, ConcordanceTally):
            self.counts(tally.comparable, tally.concordant, tally.tied)
        else:
            for value in tally.means.values():
                self.mean(value, tally.samples)
            of, size, positive = tally.of if isinstance(tally, RateTally) else ("classes", 1, None)
            names = tuple(tally.means)
            return Form(kind=tally.kind, of=of, size=size, positive=positive, names=names)
        return Form(kind=tally.kind)

    def _labels(self, tally: LabelTally) -> None:
        calibration = tally.calibration
        self.counts(tally.cells.dense(cell_count(tally.kind, tally.size)))
        self.counts(calibration.counts, calibration.hits)
        self.figures(*calibration.sums)
        if not isinstance(tally.ranking, Ranking):
            self.mean(tally.ranking, tally.samples)
            return
        bins, classes = bins_of([tally.ranking]), len(tally.ranking.sizes)
        places = ((bins.starts % STEPS - _FIRST_STEP) >> _SHIFT).clip(0, MAX_BINS - 1)
        for counts in (bins.positives, bins.negatives):
            self.counts(np.bincount(bins.rows * MAX_BINS + places, counts, classes * MAX_BINS))


class Reader:
    """Reads a sum in the order of writing. Raises `ValueError` if it cannot be one."""

    def __init__(self, vector: Tensor) -> None:
        self._rest = vector

    def counts(self, count: int) -> Tensor:
        taken = self._take(count)
        require((taken >= 0).all(), "a count is negative")
        return taken

    def figure(self) -> Fraction:
        limbs = enumerate(self._take(_LIMBS).tolist())
        return Fraction(sum(limb << place * _LIMB_BITS for place, limb in limbs), _UNIT)

    def mean(self, of_samples: int = 1) -> float | None:
        """Return `None` if it was defined for fewer samples than these."""
        samples, total = int(self.counts(1)[0]), self.figure()
        return float(total / samples) if samples >= max(of_samples, 1) else None

    def tally(self, form: Form, samples: int) -> Tally:
        if form.kind == "classes" or form.kind == "multi-label":
            return self._labels(form.kind, form, samples)
        if form.kind == "regression":
            absolute, squared, total, squares = (self.figure() for _ in range(4))
            return ResidualTally(
                samples=samples,
                absolute_errors=float(absolute),
                squared_errors=float(squared),
                mean=float(total / samples),
                squared_deviations=max(float(squares - total**2 / samples), 0.0),
            )
        if form.kind == "survival":
            comparable, concordant, tied = self.counts(3).tolist()
            pairs = {"comparable": comparable, "concordant": concordant, "tied": tied}
            return ConcordanceTally(samples=samples, **pairs)
        means = {name: self.mean() for name in form.names}
        if form.kind == "means":
            return MeanTally(samples=samples, means=means)
        return RateTally(samples=samples, means=means, of=(form.of, form.size, form.positive))

    def _labels(
        self, kind: Literal["classes", "multi-label"], form: Form, samples: int
    ) -> LabelTally:
        cells = self.counts(cell_count(kind, form.size))
        require(cells.max() <= samples, "its counts clash")
        counts, hits = (tuple(self.counts(BINS).tolist()) for _ in range(2))
        sums = tuple(float(self.figure()) for _ in range(BINS))
        classes = form.size if form.positive is None else 1
        return LabelTally(
            kind=kind,
            samples=samples,
            size=form.size,
            positive=form.positive,
            cells=Cells.of(cells),
            ranking=self._ranking(classes, samples) if classes <= MAX_RANKED else self.mean(),
            calibration=Calibration(counts=counts, hits=hits, sums=sums),
        )

    def _ranking(self, classes: int, samples: int) -> Ranking:
        both = self.counts(2 * classes * MAX_BINS).reshape(2, classes, MAX_BINS)
        require(both.max() <= samples, "its bins do not hold its samples")
        positives, negatives = both
        in_order = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1).tolist()
        pairs = (positives.sum(axis=1) * negatives.sum(axis=1)).tolist()
        aucs = [
            part / whole if whole else None for part, whole in zip(in_order, pairs, strict=True)
        ]
        used = positives + negatives > 0
        starts = _FIRST_STEP + (used.nonzero()[1] << _SHIFT)
        shifts, sizes = np.full(classes, _SHIFT), used.sum(axis=1)
        return Ranking.of([Histograms(aucs, shifts, sizes, starts, *both[:, used])])

    def _take(self, count: int) -> Tensor:
        require(count <= len(self._rest), "it is too short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken
