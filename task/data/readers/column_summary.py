"""What a site tells the server about one column."""

import re
from itertools import compress

import numpy as np
import pyarrow as pa

from task.common import DataError, Tensor, log
from task.common.names import value_key, value_order
from task.data.readers.column_kinds import guess_kind
from task.data.readers.rows import Rows
from task.data.summary import FEWEST_ROWS, ColumnKind, ColumnSummary

MAX_CATEGORIES = 100
# A column of many values may hold names or record numbers, so its values must recur more often.
MANY_VALUES = 20
FEWEST_AMONG_MANY = 20

_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]* ?[^\d\s]{1,6}")


def summarise_column(
    rows: Rows, name: str, train_rows: Tensor, given: ColumnKind | None
) -> ColumnSummary:
    rows.require(name, "the training table")
    kind = given or guess_kind(rows.train, name)
    if kind == "categorical":
        categories = _categories(rows, name, train_rows, guessed=not given)
        return ColumnSummary(name=name, kind=kind, categories=categories)
    if kind != "numeric":
        return ColumnSummary(name=name, kind=kind)
    values = rows.numbers(name)
    counts_rows = not given and _counts_up(values[: len(rows.train.lines)])
    values = values[train_rows]
    if (values > 1e150).any() or (values < -1e150).any():
        raise DataError(f"{rows.origin}: the column {name} has numbers above 1e150.")
    return ColumnSummary.of_numbers(name, values, counts_rows=counts_rows)


def _counts_up(values: Tensor) -> bool:
    return len(values) > 20 and bool(values[1] - values[0] == 1 and (np.diff(values) == 1).all())


def _categories(rows: Rows, name: str, train_rows: Tensor, *, guessed: bool) -> tuple[str, ...]:
    # Each row may have a value of its own, and 64-bit hashes take a fraction of their memory.
    hashes = rows.recoded(name, lambda text: hash(value_key(text)), pa.int64()).to_numpy()
    known, firsts = np.unique(hashes, return_index=True)
    counts = np.bincount(np.searchsorted(known, hashes[train_rows]), minlength=len(known))
    is_first = np.zeros(len(hashes), bool)
    is_first[firsts] = True
    fewest = FEWEST_AMONG_MANY if guessed and len(known) > MANY_VALUES else FEWEST_ROWS

    kept, with_unit = {}, 0
    texts = compress(rows.texts(name), is_first)
    for text, count in zip(texts, counts[np.argsort(firsts)], strict=True):
        with_unit += bool(_WITH_UNIT.fullmatch(text.strip()))
        if count >= fewest:
            kept[value_key(text)] = count
    if guessed and with_unit > max(len(known) / 2, 5):
        log.warning("%s is read as categories. If it holds numbers, remove their unit.", name)
    commonest = sorted(kept, key=lambda key: (-kept[key], value_order(key)))
    return tuple(sorted(commonest[:MAX_CATEGORIES]))
