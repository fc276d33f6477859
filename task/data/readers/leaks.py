"""Looks, at a table's holder, for a column that gives the label away."""

import numpy as np

from task.common import Tensor, derive_rng
from task.data.readers.column_summary import ReadColumn
from task.data.readers.column_values import ranks_of
from task.data.readers.targets import Targets
from task.data.samples import numbered

_MOST_ROWS_RANKED = 20_000
_FEWEST_CHANGES = 20
# What a column may leave of the label's variation, for classes and for amounts.
_CLASS_CHANGES, _RANK_VARIANCE = 0.05, 0.005


class LeakFinder:
    """Compares a table's columns with its label, on the training rows."""

    def __init__(self, goal: Targets, units: Tensor | None, train: Tensor, fewest: int) -> None:
        self._fewest = fewest
        # A patient's visits agree in many columns and in the label, so one visit stands for all.
        apart = train if units is None else train[np.unique(units[train], return_index=True)[1]]
        count = min(len(apart), _MOST_ROWS_RANKED)
        self._ranked = derive_rng(0, "leaks").choice(apart, count, replace=False)
        self._answers = [_ranks(answer) for answer in goal.answers(self._ranked)]

    def gives_label(self, column: ReadColumn) -> bool:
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
    return ranks_of(answer) if answer.dtype.kind == "f" else numbered(answer)


def _is_settled(answer: Tensor, first: Tensor, second: Tensor, kind: str) -> bool:
    if answer.dtype.kind == "f":
        left = np.square(answer[first] - answer[second]).mean() / 2
        return bool(left < _RANK_VARIANCE * answer.var())
    shares = np.bincount(answer[first]) / len(first)
    by_chance = len(first) * (1 - shares @ shares)
    borders = np.count_nonzero(shares) - 1 if kind == "numeric" else 0
    changes = np.count_nonzero(answer[first] != answer[second]) - borders
    return bool(by_chance - borders >= _FEWEST_CHANGES and changes <= _CLASS_CHANGES * by_chance)
