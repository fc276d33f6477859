"""What a site tells the server about one column."""

import re
from abc import ABC, abstractmethod
from itertools import compress

import numpy as np
import pyarrow as pa

from task.common import DataError, Tensor, log
from task.common.names import value_key, value_order
from task.data.readers.column_kinds import guess_kind
from task.data.readers.rows import Rows
from task.data.readers.ties import group_key
from task.data.summary import ColumnKind, ColumnSummary, share_of

MAX_CATEGORIES = 100
# A column of many values may hold names or record numbers, so its values must recur more often.
MANY_VALUES = 20
FEWEST_AMONG_MANY = 20

_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]* ?[^\d\s]{1,6}")
# Fewer than the marks for a missing number, because "none" and "-" can be findings.
_BLANKS = ("", "?", "na", "n/a", "#n/a", "nan", "null", "\\n")
_FEWEST_COMMON = 10


class ReadColumn(ABC):
    """One column, read once for all that is said of it."""

    def __init__(self, name: str, kind: ColumnKind, values: Tensor, fewest: int) -> None:
        self.name, self.kind, self._fewest = name, kind, fewest
        self.values = values
        """Numbers, or for other cells 64-bit hashes, which take a fraction of their memory."""

    @abstractmethod
    def summarise(self, train_rows: Tensor) -> ColumnSummary: ...


def read_column(
    rows: Rows, name: str, given: ColumnKind | None, fewest: int, *, quiet: bool = False
) -> ReadColumn:
    rows.require(name, "the training table")
    kind = given or guess_kind(rows.train, name)
    if kind == "numeric":
        column: ReadColumn = _Numbers(rows, name, fewest, guessed=not given)
    elif kind == "categorical":
        column = _Categories(rows, name, fewest, guessed=not given)
    else:
        column = _Others(rows, name, kind, fewest)
    facts = rows.train.facts(name) if not quiet and kind in ("numeric", "categorical") else None
    if facts and facts.limits and kind == "numeric":
        message = "%s: %d values in %s are limits such as <0.1, and count as that limit."
        log.info(message, rows.origin, facts.limits, name)
    if isinstance(column, _Categories) and facts and not given:
        if facts.limits and facts.is_all_numbers and len(column.hashes) > 5:
            message = "%s is read as categories. numeric-columns reads <0.1 in it as 0.1."
            log.warning(message, name)
        elif column.has_units():
            log.warning("%s is read as categories. If it holds numbers, remove their unit.", name)
    return column


def is_blank(hashes: Tensor) -> Tensor:
    return np.isin(hashes, list(map(hash, _BLANKS)))


class _Numbers(ReadColumn):
    def __init__(self, rows: Rows, name: str, fewest: int, *, guessed: bool) -> None:
        super().__init__(name, "numeric", rows.numbers(name), fewest)
        self._origin = rows.origin
        self._counts_rows = guessed and _counts_up(self.values[: len(rows.train.lines)])

    def summarise(self, train_rows: Tensor) -> ColumnSummary:
        values = self.values[train_rows]
        if (values > 1e150).any() or (values < -1e150).any():
            raise DataError(f"{self._origin}: the column {self.name} has numbers above 1e150.")
        counts_rows = self._counts_rows
        return ColumnSummary.of_numbers(self.name, values, self._fewest, counts_rows=counts_rows)


def _counts_up(values: Tensor) -> bool:
    return len(values) > 20 and bool(values[1] - values[0] == 1 and (np.diff(values) == 1).all())


class _Others(ReadColumn):
    def __init__(self, rows: Rows, name: str, kind: ColumnKind, fewest: int) -> None:
        values = np.zeros(0, np.int64)
        if kind == "id":
            values = rows.recoded(name, lambda text: hash(group_key(text)), pa.int64()).to_numpy()
        elif kind == "text":
            values = rows.recoded(name, lambda text: hash(text.strip()), pa.int64()).to_numpy()
        super().__init__(name, kind, values, fewest)

    def summarise(self, train_rows: Tensor) -> ColumnSummary:
        blanks = int(is_blank(self.values[train_rows]).sum()) if self.kind == "text" else 0
        missing = share_of(blanks, len(train_rows), self._fewest)
        return ColumnSummary(name=self.name, kind=self.kind, missing=missing)


class _Categories(ReadColumn):
    def __init__(self, rows: Rows, name: str, fewest: int, *, guessed: bool) -> None:
        values = rows.recoded(name, lambda text: hash(value_key(text)), pa.int64()).to_numpy()
        super().__init__(name, "categorical", values, fewest)
        self.hashes, firsts, counts = np.unique(values, return_index=True, return_counts=True)
        are_many = guessed and len(self.hashes) > MANY_VALUES
        self._fewest_named = max(fewest, FEWEST_AMONG_MANY if are_many else 0)
        is_first = np.zeros(len(values), bool)
        is_first[firsts] = True
        self._keys: dict[int, str] = {}
        self._with_unit = 0
        texts = compress(rows.texts(name), is_first)
        for text, count in zip(texts, counts[np.argsort(firsts)], strict=True):
            self._with_unit += bool(_WITH_UNIT.fullmatch(text.strip()))
            if count >= self._fewest_named:
                self._keys[hash(value_key(text))] = value_key(text)

    def has_units(self) -> bool:
        return self._with_unit > max(len(self.hashes) / 2, 5)

    def summarise(self, train_rows: Tensor) -> ColumnSummary:
        total = len(train_rows)
        found, counts = np.unique(self.values[train_rows], return_counts=True)
        named = counts >= self._fewest_named
        keys = map(self._keys.__getitem__, found[named].tolist())
        kept = dict(zip(keys, counts[named].tolist(), strict=True))
        commonest = sorted(kept, key=lambda key: (-kept[key], value_order(key)))[:MAX_CATEGORIES]
        return ColumnSummary(
            name=self.name,
            kind="categorical",
            categories=tuple(sorted(commonest)),
            missing=share_of(int(counts[is_blank(found)].sum()), total, self._fewest),
            # 0.9 also stands for all rows, so that a single exception does not show.
            common={
                key: min(10 * kept[key] // total, 9) / 10
                for key in commonest
                if kept[key] >= max(_FEWEST_COMMON, total / 10) and key not in _BLANKS
            },
        )
