"""Tests whether the rows that share a column's value are as alike as one person's rows are."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from task.common import Tensor
from task.data.readers.column_kinds import guess_kind
from task.data.readers.column_values import cell_values, ranks_of
from task.data.readers.rows import Rows
from task.data.samples import numbered

_FEWEST_PAIRS, _MOST_PAIRS = 20, 5000
_MOST_COMPARED = 40
_FEWEST_MEASURED = 8
# How much of a column's variation may be left among one person's rows.
_RANK_VARIANCE, _CLASS_CHANGES, _NOISY_VARIANCE = 0.2, 0.05, 0.7


class Likeness(NamedTuple):
    """What the rows that share a value have in common."""

    label: bool
    closely: bool
    """They all but agree in two columns, of which one is a measure or a date."""
    loosely: bool
    """They are clearly nearer than other rows in two measures."""


class _Pairs(NamedTuple):
    """Pairs of rows that share a candidate's value, and for numbers, that have adjacent values."""

    same: Tensor
    adjacent: Tensor | None


class _Column(NamedTuple):
    name: str
    values: Tensor
    """A measure's ranks, with NaN where it is missing, or else codes."""
    is_measure: bool
    is_date: bool = False


def likeness(
    rows: Rows, candidates: Mapping[str, Tensor], labels: Collection[str], row_hashes: Tensor | None
) -> dict[str, Likeness]:
    """Compare the rows within each of `candidates`, which number a column's values.

    `labels` names the columns of targets, and `row_hashes` are equal for copies of a row.
    """
    distinct = np.arange(len(rows))
    if row_hashes is not None:  # Copies of a row are alike in every column.
        distinct = np.sort(np.unique(row_hashes, return_index=True)[1])
    pairs = {name: _pairs(rows, name, own, distinct) for name, own in candidates.items()}
    pairs = {name: own for name, own in pairs.items() if own.same.shape[1] >= _FEWEST_PAIRS}
    settled: dict[str, list[tuple[str, bool]]] = {name: [] for name in candidates}
    near = dict.fromkeys(candidates, 0)
    for other in _compared(rows, labels) if pairs else ():
        for name, own in pairs.items():
            left = _variation_left(own, other) if name != other.name else math.nan
            if left < (_RANK_VARIANCE if other.is_measure else _CLASS_CHANGES):
                settled[name].append((other.name, other.is_measure or other.is_date))
            # Among numbers, a measure that two others follow would pass this too.
            if other.is_measure and own.adjacent is None:
                near[name] += left < min(_NOISY_VARIANCE, 1 - 5 * math.sqrt(2 / own.same.shape[1]))
    return {
        name: Likeness(
            label=any(column in labels for column, _ in own),
            closely=len(own) > 1 and any(is_telling for _, is_telling in own),
            loosely=near[name] > 1,
        )
        for name, own in settled.items()
    }


def _pairs(rows: Rows, name: str, numbers: Tensor, distinct: Tensor) -> _Pairs:
    is_numeric = rows.train.facts(name).looks_numeric
    keys = cell_values(rows, name) if is_numeric else numbers
    order = distinct[np.argsort(keys[distinct], kind="stable")]
    pairs = np.stack([order[:-1], order[1:]])
    is_same = numbers[pairs[0]] == numbers[pairs[1]]
    same, adjacent = (
        own[:, :: own.shape[1] // _MOST_PAIRS + 1]
        for own in (pairs[:, is_same], pairs[:, ~is_same])
    )
    return _Pairs(same, adjacent if is_numeric else None)


def _compared(rows: Rows, labels: Collection[str]) -> Iterator[_Column]:
    names = sorted(rows.shared_names(), key=lambda name: name not in labels)
    for name in names[:_MOST_COMPARED]:
        kind = guess_kind(rows.train, name)
        values = cell_values(rows, name)
        if kind == "numeric" and np.isfinite(np.unique(values)).sum() >= _FEWEST_MEASURED:
            # Rows that count up are alike whenever they are neighbours.
            if not (np.diff(values) >= 0).all() or (np.diff(values) == 0).any():
                yield _Column(name, np.where(np.isnan(values), np.nan, ranks_of(values)), True)
        elif kind != "empty":
            yield _Column(name, numbered(values.view(np.int64)), False, kind == "date")


def _variation_left(pairs: _Pairs, column: _Column) -> float:
    """Return the share of a column's variation that is left within a value, or NaN.

    It is NaN unless the column jumps from one value to the next. That tells a record number from
    a measure, which others follow smoothly.
    """

    def variation(of: Tensor) -> float:
        first, second = column.values[of]
        gaps = np.square(first - second) / 2 if column.is_measure else (first != second) * 1.0
        known = gaps[~np.isnan(gaps)]
        return float(known.mean()) if len(known) > len(gaps) / 2 else math.nan

    paired = column.values[pairs.same[0]]
    if column.is_measure:
        known = paired[~np.isnan(paired)]
        by_chance = float(known.var()) if len(known) else 0.0
    else:
        by_chance = float(1 - np.square(np.bincount(paired) / len(paired)).sum())
        if by_chance * len(paired) < _FEWEST_PAIRS / 2:
            return math.nan
    is_rough = pairs.adjacent is None or variation(pairs.adjacent) > by_chance / 2
    return variation(pairs.same) / by_chance if by_chance and is_rough else math.nan
