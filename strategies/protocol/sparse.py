"""Tensors of which only some entries are sent."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from task.common.storage import Tensor


@dataclass(frozen=True, eq=False)
class Masked:
    kept: Tensor
    """Booleans in the tensor's shape."""
    values: Tensor
    """The kept entries, in row-major order."""


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A whole tensor that is `origin`, or else zero, but for some rows."""

    origin: Tensor | None
    changed: Tensor
    """A boolean for each row."""
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.changed), *self.values.shape[1:])

    def whole(self) -> Tensor:
        origin = self.origin
        tensor = np.zeros(self.shape, self.values.dtype) if origin is None else origin.copy()
        tensor[self.changed] = self.values
        return tensor


def entries_sent(tensor: Tensor | Masked) -> int:
    return tensor.values.size if isinstance(tensor, Masked) else tensor.size


def keep_most_changed(
    tensor: Tensor, before: Tensor, share: Fraction, group_size: int
) -> Tensor | Masked:
    """Keep about `share` of each run of `group_size` entries: those that changed most.

    Every group loses one entry at least and keeps one at least. Among ties, the lower index is
    left out. The share is a fraction so that halves are exact, and round to even.
    """
    if group_size < 2:
        return tensor
    left_out = min(max(round(group_size * (1 - share)), 1), group_size - 1)
    change = np.abs(tensor - before).reshape(-1, group_size)
    # Partitioning finds the threshold in linear time, where a stable sort would not.
    threshold = np.partition(change, left_out - 1, axis=1)[:, left_out - 1 : left_out]
    below, tied = change < threshold, change == threshold
    ties_to_drop = left_out - below.sum(axis=1, keepdims=True)
    kept = ~(below | (tied & (tied.cumsum(axis=1) <= ties_to_drop))).reshape(tensor.shape)
    return Masked(kept, tensor[kept])
