"""Inputs that are read when a batch needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from task.common import Tensor


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array of samples, of which only small `keys` are in memory, such as the files' names."""

    keys: Tensor
    """One row for each sample."""
    load: Callable[[Tensor], Tensor]
    """Maps rows of `keys` to their samples."""
    sample_shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Tensor | slice) -> "LazyArray":
        return replace(self, keys=self.keys[rows])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.sample_shape)

    def read(self) -> Tensor:
        return self.load(self.keys)

    def map(self, change: Callable[[Tensor], Tensor]) -> "LazyArray":
        """Apply `change` to whatever is read. It must keep the shape."""
        return replace(self, load=lambda keys: change(self.load(keys)))


Inputs: TypeAlias = Tensor | LazyArray


def read(inputs: Inputs) -> Tensor:
    return inputs.read() if isinstance(inputs, LazyArray) else inputs


def concatenate(parts: Sequence[Inputs]) -> Inputs:
    """Join arrays, and read none that is lazy."""
    arrays = [part for part in parts if not isinstance(part, LazyArray)]
    if len(arrays) == len(parts):
        return np.concatenate(arrays)
    lazy = [part for part in parts if isinstance(part, LazyArray)]
    if not arrays and all(_are_alike(part, lazy[0]) for part in lazy):
        return replace(lazy[0], keys=np.concatenate([part.keys for part in lazy]))
    starts = np.cumsum([0, *map(len, parts)])

    def load(rows: Tensor) -> Tensor:
        owners = np.searchsorted(starts, rows, side="right") - 1
        found = [read(parts[i][rows[owners == i] - starts[i]]) for i in np.unique(owners)]
        return np.concatenate(found)[np.argsort(np.argsort(owners, kind="stable"))]

    return LazyArray(np.arange(starts[-1]), load, parts[0].shape[1:])


def _are_alike(one: LazyArray, other: LazyArray) -> bool:
    return one.load == other.load and one.keys.shape[1:] == other.keys.shape[1:]
