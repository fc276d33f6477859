"""Reads any column as numbers that are equal where its cells mean the same."""

import numpy as np
import pyarrow as pa

from task.common import Tensor
from task.common.names import value_key
from task.data.readers.rows import Rows


def cell_values(rows: Rows, name: str) -> Tensor:
    """Return floats for a column of numbers, with NaN where a cell is none, and else hashes."""
    if rows.train.facts(name).looks_numeric:
        numbers = np.concatenate([file.readable_numbers(name) for file in rows.files])
        return np.where(np.isnan(numbers), np.nan, numbers + 0.0)  # One NaN, and one zero.
    return category_hashes(rows, name)


def category_hashes(rows: Rows, name: str) -> Tensor:
    hashes: Tensor = rows.recoded(name, lambda text: hash(value_key(text)), pa.int64()).to_numpy()
    return hashes


def ranks_of(values: Tensor) -> Tensor:
    """Rank numbers, and give those that are equal the middle of their ranks."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Tensor = (counts.cumsum() - counts / 2)[codes]
    return ranks


def counts_up(values: Tensor) -> bool:
    """Whether the numbers only count the rows."""
    return len(values) > 20 and bool(values[1] - values[0] == 1 and (np.diff(values) == 1).all())
