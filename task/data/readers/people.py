"""Finds the column that tells whose each row is, in a table with several rows a person."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import Tensor
from task.data.readers.column_kinds import count_distinct, guess_kind, in_words, is_personal_name
from task.data.readers.likeness import Likeness, likeness
from task.data.readers.numbers import MISSING
from task.data.readers.rows import Rows
from task.data.readers.ties import group_key
from task.data.samples import numbered

_WHO = (
    r"u?subj(ect)?|pat(ient(en|in)?)?|pa[cz]i?ente?|pacjenta?|proband(en)?|participante?|"
    r"volunteer|respondent|person|individual|customer|member|user|student|donor|mrn|ssn|nhs"
)
_NUMBER = r"id|identifier|key|code|no|nr|nbr|num|number|nummer|#"
_PERSON = re.compile(rf"(.* )?({_WHO})( ?({_NUMBER})\.?)?|(.* )?pt ?({_NUMBER})\.?|[pe]id")
_OWN_NAME = re.compile(rf"(({_NUMBER}) )?({_WHO})( ?({_NUMBER})\.?)?")
_WITH_STEM = r"^\S*\d\S*[-_./][^-_./\s]+$"
_LAST_PART = re.compile(r"[-_./][^-_./]*$")
_NO_PERSON = re.compile(
    r"\b(site|cent(er|re)|hospital|clinic|ward|unit|department|region|country|study|trial|arm|"
    r"doctor|physician|surgeon|provider|type|category|class|source|diagnosis|drug|product|"
    r"year|quarter|season|month|week|day|city|county|state|species|breed|brand|make|model)\b"
)
_FIRST_NAME = re.compile(r"first|given|fore|middle|vor|prénom")
_FEWEST_NAMED, _FEWEST_PEOPLE, _MANY_PEOPLE = 5, 8, 20
_MOST_ROWS_EACH = 50
_MOST_CANDIDATES = 8


class People(NamedTuple):
    column: str
    numbers: Tensor
    """The person behind each row."""


def find_people(
    rows: Rows,
    candidates: Sequence[str],
    inputs: Collection[str],
    labels: Collection[str],
    parts: Tensor | None,
    row_hashes: Tensor | None,
) -> People | None:
    """Return the one of `candidates` whose values stand for people, if some recur.

    A column's name decides where it can, and else whether rows that share a value are alike.
    `inputs` are known to hold no people, unless their name says so. `labels` are the columns of
    targets. `parts` numbers each row's file or client, and `row_hashes` are equal for copies.
    """
    file = rows.train
    ids = [name for name in candidates if guess_kind(file, name) == "id"]

    @cache
    def people_by(name: str) -> People:
        return People(name, _numbers(rows, name))

    def recurring(names: Sequence[str]) -> list[People]:
        found = map(people_by, names)
        return sorted((own for own in found if _recurs(own.numbers, parts)), key=_count)

    persons = [name for name in ids if _PERSON.fullmatch(in_words(file, name))]
    persons += [name for name in candidates if name not in ids and _numbers_people(rows, name)]
    named = [own for own in map(people_by, persons) if _count(own) > 1]
    if found := [own for own in named if _recurs(own.numbers, parts)]:
        return min(found, key=_count)
    if named:
        return _with_alike_rows(rows, list(_stems(rows, persons)), labels, row_hashes)
    names = [name for name in ids if is_personal_name(file, name) and not _FIRST_NAME.search(name)]
    if found := [own for own in recurring(names) if _count(own) > 1]:
        return found[-1]
    others = _varied(rows, [name for name in candidates if name in ids or name not in inputs])
    if alike := _with_alike_rows(rows, recurring(others), labels, row_hashes):
        return alike
    unnamed = [name for name in ids if name not in persons and not is_personal_name(file, name)]
    for own in reversed(recurring(unnamed)):
        name = in_words(file, own.column)
        is_small = name == "id" or len(rows) <= _MOST_ROWS_EACH * _count(own)
        if is_small and _count(own) >= _FEWEST_PEOPLE and not _NO_PERSON.search(name):
            return own
    return _with_alike_rows(rows, list(_stems(rows, others)), labels, row_hashes)


def _numbers_people(rows: Rows, name: str) -> bool:
    """Whether a column is called after a person, and numbers a few, as `subject` does 1 to 6."""
    file = rows.train
    if not _OWN_NAME.fullmatch(in_words(file, name)) or file.facts(name).has_fractions:
        return False
    return _mostly(rows, name, r"^\S*\d\S* *$") and count_distinct(file, name) >= _FEWEST_NAMED


def _stems(rows: Rows, names: Sequence[str]) -> Iterator[People]:
    """Yield codes such as P017_V2 without their last part, which may count a person's visits."""
    for name in names:
        if not rows.train.facts(name).looks_numeric and _mostly(rows, name, _WITH_STEM):
            yield People(name, _numbers(rows, name, stems=True))


def _mostly(rows: Rows, name: str, pattern: str) -> bool:
    cells = next(rows.train.text_chunks(name))
    return bool(pc.sum(pc.match_substring_regex(cells, pattern)).as_py() > 0.9 * len(cells))


def _numbers(rows: Rows, name: str, *, stems: bool = False) -> Tensor:
    """Number the column's values. A row without one counts as a person of its own."""

    def hashed(text: str) -> int:
        key = group_key(_LAST_PART.sub("", text) if stems else text)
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
    """Return the columns of words or whole numbers with the most values, and the first two."""
    file, counts = rows.train, {}
    for name in names:
        if guess_kind(file, name) not in ("date", "empty") and not file.facts(name).has_fractions:
            counts[name] = pc.count_distinct(next(file.text_chunks(name))).as_py()
    varied = [name for name in counts if counts[name] >= _FEWEST_PEOPLE]
    most = set(sorted(varied, key=lambda name: -counts[name])[:_MOST_CANDIDATES])
    return [name for name in varied if name in most or name in varied[:2]]


def _could_be_people(people: People) -> bool:
    sizes = np.bincount(people.numbers)
    is_spread = sizes.max() <= len(people.numbers) / 4
    recur = len(sizes) <= 0.9 * len(people.numbers)
    return bool(is_spread and recur and np.count_nonzero(sizes > 1) >= _FEWEST_PEOPLE)


def _with_alike_rows(
    rows: Rows, candidates: Sequence[People], labels: Collection[str], row_hashes: Tensor | None
) -> People | None:
    """Return the first of the candidates whose rows are as alike as a person's."""
    possible = [own for own in candidates if _could_be_people(own)]
    found = likeness(rows, {own.column: own.numbers for own in possible}, labels, row_hashes)
    return next((own for own in possible if _are_people(rows, own, found[own.column])), None)


def _are_people(rows: Rows, candidate: People, alike: Likeness) -> bool:
    count, kind = _count(candidate), guess_kind(rows.train, candidate.column)
    is_of_things = bool(_NO_PERSON.search(in_words(rows.train, candidate.column)))
    if count < _MANY_PEOPLE or len(rows) > _MOST_ROWS_EACH * count:
        # A month or a ward settles the columns that describe it, and is an input like them.
        return alike.closely and not is_of_things
    # A column of people is no input, so texts and kinds of things need the stronger evidence.
    is_dispensable = kind == "id" or not (kind == "text" or is_of_things)
    return alike.closely or (is_dispensable and (alike.label or alike.loosely))
