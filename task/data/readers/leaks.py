"""Looks, at a table's holder, for what would make its held-out score better than the truth."""

import numpy as np

from task.common import Tensor, derive_rng
from task.data.readers.column_summary import ReadColumn, is_blank
from task.data.readers.targets import Targets
from task.data.summary import FEWEST_TO_SCORE, ColumnSummary, share_of

# An identifier with fewer values names wards or codes, and not people.
_FEWEST_IDS = 10
_LEAST_SHARE = 0.02
_MOST_ROWS_RANKED = 20_000
_FEWEST_CHANGES = 20
# What a column may leave of the label's variation, for classes and for amounts.
_CLASS_CHANGES, _RANK_VARIANCE = 0.05, 0.005
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class LeakFinder:
    """Takes a table's columns one after another."""

    def __init__(
        self, goal: Targets, groups: Tensor | None, train: Tensor, test: Tensor, fewest: int
    ) -> None:
        self._train, self._test, self._fewest = train, test, max(fewest, FEWEST_TO_SCORE)
        self._has_groups = groups is not None
        self._rng = derive_rng(0, "leaks")
        # A patient's visits agree in many columns and in the label, so one visit stands for all.
        apart = train if groups is None else train[np.unique(groups[train], return_index=True)[1]]
        self._ranked = self._rng.choice(apart, min(len(apart), _MOST_ROWS_RANKED), replace=False)
        self._answers = [_ranks(answer) for answer in goal.answers(self._ranked)]
        self._rows = np.zeros(len(goal.strata.codes), np.uint64)
        self._log_chance = 0.0
        for answer in goal.answers(np.arange(len(self._rows))):
            self._mix(answer.astype(np.float64))

    def take(self, column: ReadColumn, summary: ColumnSummary) -> ColumnSummary:
        """Return the summary with what was found in this column."""
        if column.kind == "id":
            return summary.model_copy(update={"recurs": self._recurs(column.values)})
        if summary.counts_rows or summary.kind not in ("numeric", "categorical", "text"):
            return summary
        self._add_to_rows(column.values)
        gives_label = column.kind != "text" and self._gives_label(column)
        return summary.model_copy(update={"gives_label": gives_label})

    def duplicates(self) -> float:
        """Return the share of held-out rows with a twin in training, if chance cannot give it."""
        twins = int(np.isin(self._rows[self._test], self._rows[self._train]).sum())
        by_chance = len(self._train) * np.exp(self._log_chance)
        # Real columns agree more often than independent ones would, hence the wide margin.
        if twins < _LEAST_SHARE * len(self._test) or by_chance > 0.001:
            return 0.0
        return share_of(twins, len(self._test), self._fewest)

    def _recurs(self, ids: Tensor) -> bool:
        train, test = (own[~is_blank(own)] for own in (ids[self._train], ids[self._test]))
        seen = test[np.isin(test, train)]
        is_common = len(seen) >= max(self._fewest, _LEAST_SHARE * len(test))
        return is_common and not self._has_groups and len(np.unique(seen)) >= _FEWEST_IDS

    def _add_to_rows(self, values: Tensor) -> None:
        """Fold a column into each row's hash, and into the chance that two rows are equal."""
        self._mix(values)
        _, counts = np.unique(values[self._ranked], return_counts=True)
        pairs = len(self._ranked) * (len(self._ranked) - 1)
        self._log_chance += np.log(max(int(counts @ (counts - 1)), 1) / max(pairs, 1))

    def _mix(self, values: Tensor) -> None:
        self._rows ^= values.view(np.uint64)
        self._rows *= _MIXER
        self._rows ^= self._rows >> np.uint64(32)

    def _gives_label(self, column: ReadColumn) -> bool:
        """Whether rows that are neighbours by this column all but always share their label."""
        values = column.values[self._ranked]
        order = np.argsort(values, kind="stable")  # The rows are shuffled, and so are their ties.
        first, second = order[:-1], order[1:]
        if column.kind == "categorical":
            are_alike = values[first] == values[second]
            first, second = first[are_alike], second[are_alike]
        if len(first) < max(self._fewest, _FEWEST_CHANGES, len(order) // 2):
            return False
        return any(_is_settled(answer, first, second, column.kind) for answer in self._answers)


def _ranks(answer: Tensor) -> Tensor:
    """Number the classes, or give amounts their ranks as floats."""
    _, codes, counts = np.unique(answer, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[codes] if answer.dtype.kind == "f" else codes


def _is_settled(answer: Tensor, first: Tensor, second: Tensor, kind: str) -> bool:
    if answer.dtype.kind == "f":
        left = np.square(answer[first] - answer[second]).mean() / 2
        return bool(left < _RANK_VARIANCE * answer.var())
    shares = np.bincount(answer[first]) / len(first)
    by_chance = len(first) * (1 - shares @ shares)
    borders = np.count_nonzero(shares) - 1 if kind == "numeric" else 0
    changes = np.count_nonzero(answer[first] != answer[second]) - borders
    return bool(by_chance - borders >= _FEWEST_CHANGES and changes <= _CLASS_CHANGES * by_chance)
