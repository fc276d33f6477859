"""Finds the column that tells whose each row is, in a table with several rows a person."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import Tensor
from task.data.readers.column_kinds import guess_kind, in_words, is_personal_name
from task.data.readers.column_values import cell_values, ranks_of
from task.data.readers.numbers import MISSING
from task.data.readers.rows import Rows
from task.data.readers.ties import group_key
from task.data.samples import numbered

_PERSON = re.compile(
    r"(.* )?(u?subj(ect)?|pat(ient)?|pt|participant|person|individual|customer|member|user|"
    r"student|donor|mrn|ssn|nhs)( ?(id|identifier|key|code|no|nr|nbr|num|number|#)\.?)?|[pe]id"
)
_NO_PERSON = re.compile(
    r"\b(site|cent(er|re)|hospital|clinic|ward|unit|department|region|country|study|trial|arm|"
    r"doctor|physician|surgeon|provider|type|category|class|source|diagnosis|drug|product)\b"
)
_FIRST_NAME = re.compile(r"first|given|fore|middle|vor|prénom")
_FEWEST_PEOPLE = 8
_MOST_ROWS_EACH = 50
_FEWEST_PAIRS, _MOST_PAIRS = 20, 5000
_MOST_CANDIDATES, _MOST_COMPARED = 8, 40
# How much of a column's variation may be left among one person's rows.
_RANK_VARIANCE, _CLASS_CHANGES = 0.2, 0.05


class People(NamedTuple):
    column: str
    numbers: Tensor
    """The person behind each row."""


def find_people(
    rows: Rows,
    candidates: Sequence[str],
    inputs: Collection[str],
    parts: Tensor | None,
    row_hashes: Tensor | None,
) -> People | None:
    """Return the one of `candidates` whose values stand for people, if some recur.

    A column's name decides where it can, and else whether rows that share a value are alike.
    `inputs` are known to hold no people, unless their name says so. `parts` numbers each row's
    file or client, and `row_hashes` are equal for rows that are copies of each other.
    """
    file = rows.train
    ids = [name for name in candidates if guess_kind(file, name) == "id"]

    def recurring(names: Sequence[str]) -> list[People]:
        found = (People(name, _numbers(rows, name)) for name in names)
        return sorted((own for own in found if _recurs(own.numbers, parts)), key=_count)

    persons = [name for name in ids if _PERSON.fullmatch(in_words(file, name))]
    found = [own for own in recurring(persons) if _count(own) > 1]
    if found or any(_count(People(name, _numbers(rows, name))) > 1 for name in persons):
        return next(iter(found), None)
    names = [name for name in ids if is_personal_name(file, name) and not _FIRST_NAME.search(name)]
    if found := [own for own in recurring(names) if _count(own) > 1]:
        return found[-1]
    others = _varied(rows, [name for name in candidates if name in ids or name not in inputs])
    possible = [own for own in recurring(others) if _could_be_people(own)]
    if found := _with_alike_rows(rows, possible, row_hashes):
        return found[0]
    unnamed = [name for name in ids if name not in persons and not is_personal_name(file, name)]
    for own in reversed(recurring(unnamed)):
        name = in_words(file, own.column)
        is_small = name == "id" or len(rows) <= _MOST_ROWS_EACH * _count(own)
        if is_small and _count(own) >= _FEWEST_PEOPLE and not _NO_PERSON.search(name):
            return own
    return None


def _numbers(rows: Rows, name: str) -> Tensor:
    """Number the column's values. A row without one counts as a person of its own."""

    def hashed(text: str) -> int:
        key = group_key(text)
        return 0 if key in MISSING else hash(key) | 1

    hashes = rows.recoded(name, hashed, pa.int64()).to_numpy()
    return numbered(np.where(hashes == 0, 2 * np.arange(len(hashes)), hashes))


def _count(people: People) -> int:
    return int(people.numbers.max()) + 1


def _recurs(numbers: Tensor, parts: Tensor | None) -> bool:
    """Whether a value recurs, other than by a count that starts anew in each file or client."""
    if numbers.max() + 1 == len(numbers):
        return False
    if parts is None or len(np.unique(numbers * (parts.max() + 1) + parts)) < len(numbers):
        return True
    return len(set(numbers[np.unique(parts, return_index=True)[1]])) > 1


def _varied(rows: Rows, names: Sequence[str]) -> list[str]:
    """Return the columns of words or whole numbers with the most values in the first rows."""
    file, counts = rows.train, {}
    for name in names:
        if guess_kind(file, name) not in ("date", "empty") and not file.facts(name).has_fractions:
            counts[name] = pc.count_distinct(next(file.text_chunks(name))).as_py()
    varied = [name for name in counts if counts[name] >= _FEWEST_PEOPLE]
    most = set(sorted(varied, key=lambda name: -counts[name])[:_MOST_CANDIDATES])
    return [name for name in varied if name in most]


def _could_be_people(people: People) -> bool:
    sizes = np.bincount(people.numbers)
    is_spread = sizes.max() <= len(people.numbers) / 4
    recur = len(sizes) <= 0.9 * len(people.numbers)
    return bool(is_spread and recur and np.count_nonzero(sizes > 1) >= _FEWEST_PEOPLE)


class _Pairs(NamedTuple):
    """Pairs of rows that share a candidate's value, and for numbers, that have adjacent values."""

    same: Tensor
    adjacent: Tensor | None


def _with_alike_rows(
    rows: Rows, candidates: Sequence[People], row_hashes: Tensor | None
) -> list[People]:
    """Keep the candidates that settle two other columns, of which one is a measure or a date."""
    distinct = np.arange(len(rows))
    if row_hashes is not None:  # Copies of a row are alike in every column.
        distinct = np.sort(np.unique(row_hashes, return_index=True)[1])
    pairs = {own.column: _pairs(rows, own, distinct) for own in candidates}
    pairs = {name: own for name, own in pairs.items() if own.same.shape[1] >= _FEWEST_PAIRS}
    settled: dict[str, list[bool]] = {name: [] for name in pairs}
    for other, values, is_measure, is_date in _compared(rows) if pairs else ():
        for name, own in pairs.items():
            if name != other and _settles(own, values, is_measure):
                settled[name].append(is_measure or is_date)
    found = [name for name, columns in settled.items() if len(columns) > 1 and any(columns)]
    return [own for own in candidates if own.column in found]


def _pairs(rows: Rows, people: People, distinct: Tensor) -> _Pairs:
    is_numeric = rows.train.facts(people.column).looks_numeric
    keys = cell_values(rows, people.column) if is_numeric else people.numbers
    order = distinct[np.argsort(keys[distinct], kind="stable")]
    pairs = np.stack([order[:-1], order[1:]])
    is_same = people.numbers[pairs[0]] == people.numbers[pairs[1]]
    same, adjacent = (
        own[:, :: own.shape[1] // _MOST_PAIRS + 1]
        for own in (pairs[:, is_same], pairs[:, ~is_same])
    )
    return _Pairs(same, adjacent if is_numeric else None)


def _compared(rows: Rows) -> Iterator[tuple[str, Tensor, bool, bool]]:
    """Yield columns as ranks if they are measures, and else as codes. Missing numbers are NaN."""
    for name in rows.shared_names()[:_MOST_COMPARED]:
        kind = guess_kind(rows.train, name)
        values = cell_values(rows, name)
        if kind == "numeric" and np.count_nonzero(np.isfinite(np.unique(values))) >= _FEWEST_PEOPLE:
            # Rows that count up are alike whenever they are neighbours.
            if not (np.diff(values) >= 0).all() or (np.diff(values) == 0).any():
                yield name, np.where(np.isnan(values), np.nan, ranks_of(values)), True, False
        elif kind != "empty":
            yield name, numbered(values.view(np.int64)), False, kind == "date"


def _settles(pairs: _Pairs, values: Tensor, is_measure: bool) -> bool:
    """Whether a column hardly varies within a value, but does from one value to the next.

    The second part tells a record number from a measure, which others follow smoothly.
    """

    def variation(of: Tensor) -> float:
        first, second = values[of]
        gaps = np.square(first - second) / 2 if is_measure else (first != second) * 1.0
        known = gaps[~np.isnan(gaps)]
        return float(known.mean()) if len(known) > len(gaps) / 2 else np.nan

    paired = values[pairs.same[0]]
    if is_measure:
        known = paired[~np.isnan(paired)]
        by_chance, share = float(known.var()) if len(known) else 0.0, _RANK_VARIANCE
    else:
        by_chance, share = 1 - np.square(np.bincount(paired) / len(paired)).sum(), _CLASS_CHANGES
        if by_chance * len(paired) < _FEWEST_PAIRS / 2:
            return False
    is_rough = pairs.adjacent is None or variation(pairs.adjacent) > by_chance / 2
    return bool(variation(pairs.same) < share * by_chance and is_rough)
