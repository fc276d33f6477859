"""The rows of a training table and of its test table, as one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from task.common import DataError, Tensor
from task.data.readers.table_file import TableFile


class Rows:
    def __init__(self, files: Sequence[TableFile]) -> None:
        self.files = files
        self.train = files[0]
        self.origin = self.train.origin

    def __len__(self) -> int:
        return sum(len(file.lines) for file in self.files)

    def is_test(self) -> Tensor | None:
        return np.arange(len(self)) >= len(self.train.lines) if len(self.files) > 1 else None

    def require(self, name: str, setting: str) -> None:
        for file in self.files:
            file.require(name, setting)

    def shared_names(self) -> list[str]:
        """Name the columns of numbers or text that every file has, with the withheld ones."""
        others = [set(file.every_name()) for file in self.files[1:]]
        return [name for name in self.train.every_name() if all(name in own for own in others)]

    def place(self, row: int) -> str:
        count = len(self.train.lines)
        return self.train.place(row) if row < count else self.files[1].place(row - count)

    def texts(self, name: str, *, lists: bool = False) -> Iterator[str]:
        return chain.from_iterable(file.texts(name, lists=lists) for file in self.files)

    def recoded(self, name: str, change: Callable[[str], object], kind: pa.DataType) -> pa.Array:
        """Return `change` of every cell, which is worked out once for cells that are alike."""
        parts = []
        for chunk in chain.from_iterable(file.text_chunks(name) for file in self.files):
            coded = chunk.dictionary_encode()
            changed = pa.array(map(change, coded.dictionary.to_pylist()), kind)
            parts.append(changed.take(coded.indices))
        return pa.concat_arrays(parts)

    def numbers(self, name: str, *, exact: bool = False) -> Tensor:
        parts = [file.exact_numbers(name) if exact else file.numbers(name) for file in self.files]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def refuse_first(self, is_bad: Tensor, problem: str, public: str = "") -> None:
        if is_bad.any():
            raise DataError(f"{self.place(int(is_bad.argmax()))}: {problem}", public=public)
