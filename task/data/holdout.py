"""Chooses the rows that a client holds out, so that nothing of them is among those it trains on."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from task.common import DataError, SettingsError, Tensor, derive_rng, log
from task.data.samples import Samples
from task.data.splits import own_split

MAX_FOLDS = 100


class Fold(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        number, _, total = text.partition("/")
        fold = cls(int(number), int(total))
        if not (1 <= fold.number <= fold.total and 2 <= fold.total <= MAX_FOLDS):
            raise ValueError("there is no such fold")
        return fold

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


class Division(NamedTuple):
    train: Tensor
    test: Tensor
    ranks: Tensor | None = None
    """Of the training rows, for `hold_out_highest` to choose the validation rows by."""


@dataclass(frozen=True)
class Holdout:
    seed: int
    fraction: float
    fold: Fold | None = None

    def divide(
        self, samples: Samples, rows: Tensor, client: str, *, keeps_test_part: bool = True
    ) -> Division:
        """Divide one client's `rows`. A test part that they come with stays, unless by folds."""
        rng = derive_rng(self.seed, "hold-out", 0, client)
        ranks = _ranks(samples, rows, rng)
        is_test = samples.is_test if keeps_test_part else None
        if self.fold:
            is_out = _folds(samples, rows, ranks, self.fold.total, client, rng) == self.fold.number
        elif ranks is None:
            return Division(*own_split(is_test, rows, client, self.seed, self.fraction))
        elif is_test is not None:
            is_out = is_test[rows]
            is_kept = ~is_out & np.isin(rows, kept_apart(samples, rows[~is_out], rows[is_out]))
            return Division(rows[is_kept], rows[is_out], ranks[is_kept])
        else:
            is_out = hold_out_highest(ranks, self.fraction)
        return Division(rows[~is_out], rows[is_out], None if ranks is None else ranks[~is_out])

    def redivide(self, samples: Samples, rows: Tensor, is_out: Tensor, client: str) -> Division:
        """Hold out the marked ones of a client's `rows`, in place of those that it would choose."""
        ranks = _ranks(samples, rows, derive_rng(self.seed, "hold-out", 0, client))
        return Division(rows[~is_out], rows[is_out], None if ranks is None else ranks[~is_out])


def hold_out_highest(ranks: Tensor, fraction: float) -> Tensor:
    """Mark the rows of the highest ranks, as near to `fraction` of them as whole ranks allow."""
    found, counts = np.unique(ranks, return_counts=True)
    if not fraction or len(found) < 2:
        return np.zeros(len(ranks), bool)
    above = len(ranks) - counts.cumsum()[:-1]
    is_out: Tensor = ranks > found[np.abs(above - fraction * len(ranks)).argmin()]
    return is_out


def kept_apart(samples: Samples, train: Tensor, test: Tensor) -> Tensor:
    """Return the training part that the data came with, without its copies of test samples.

    Parts that share a group are refused.
    """
    groups = samples.groups
    shared = 0 if groups is None else len(np.intersect1d(groups[train], groups[test]))
    if shared:
        name = samples.group_name or "group-column"
        problem = f"values of {name} are in both the training and the test part"
        advice = "Give all the samples as one set, or move each group to one side"
        if samples.group_name:
            advice += ". If they are not the same people, set group-column to none"
        raise DataError(f"{shared} {problem}. {advice}.", public=f"some {problem}. {advice}")
    if samples.copies is None:
        return train
    is_copy = np.isin(samples.copies[train], samples.copies[test])
    if len(train) and is_copy.all():
        problem = "training sample is also in the test part"
        raise DataError(f"Every {problem}. Give the samples once.", public=f"every {problem}")
    if is_copy.any():
        message = "%d of %d training samples are copies of test samples, and are left out."
        log.warning(message, is_copy.sum(), len(train))
    apart: Tensor = train[~is_copy]
    return apart


def _ranks(samples: Samples, rows: Tensor, rng: Generator) -> Tensor | None:
    """Rank the rows by time, or else their groups at random. A group goes by its latest row."""
    times = None if samples.times is None else samples.times[rows]
    if samples.units is not None:
        _, firsts, groups = np.unique(samples.units[rows], return_index=True, return_inverse=True)
        if times is None:
            # In the order of their first rows, which is the same in a site's own file.
            drawn: Tensor = rng.permutation(len(firsts))[firsts.argsort().argsort()]
            return drawn[groups]
        latest = np.full(len(firsts), -np.inf)
        np.maximum.at(latest, groups, times)
        if samples.group_name:  # Everyone may have been seen on the last day.
            drawn = rng.permutation(len(firsts))[firsts.argsort().argsort()]
            latest = np.lexsort((drawn, latest)).argsort()
        times = latest[groups]
    return None if times is None else np.unique(times, return_inverse=True)[1]


def _folds(
    samples: Samples, rows: Tensor, ranks: Tensor | None, total: int, client: str, rng: Generator
) -> Tensor:
    """Number each row's fold. Rows, or whole groups, are dealt out in turn, class by class."""
    if samples.times is not None:
        raise SettingsError("These samples were split by group or time before. Give their table.")
    units = rng.permutation(len(rows)) if ranks is None else ranks
    _, firsts = np.unique(units, return_index=True)
    if len(firsts) < total:
        kind = "samples" if ranks is None else "groups"
        raise SettingsError(f"Client {client} has {len(firsts)} {kind}, too few for {total} folds.")
    turns = np.argsort(samples.labels.codes[rows[firsts]], kind="stable").argsort()
    numbers: Tensor = turns[units] % total + 1
    return numbers
