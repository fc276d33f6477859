"""The units that DP-SGD samples and clips: groups of rows, such as a patient's, or single rows."""

from collections.abc import Iterator

import numpy as np

from task.common import Tensor


class Units:
    """Finds the rows of each unit. `groups` has a number for each row, if rows belong together."""

    def __init__(self, rows: int, groups: Tensor | None) -> None:
        numbers = np.arange(rows) if groups is None else np.asarray(groups)
        self._order = np.argsort(numbers, kind="stable")
        _, self._starts, self._sizes = np.unique(
            numbers[self._order], return_index=True, return_counts=True
        )
        self.count = len(self._sizes)

    def rows_of(self, units: Tensor) -> Iterator[Tensor]:
        """Yield the rows of some units, in one array for each size of unit.

        Units of one row come as a vector, and larger ones as a matrix with a line for each.
        """
        sizes = self._sizes[units]
        for size in np.unique(sizes):
            rows = self._order[self._starts[units[sizes == size], None] + np.arange(size)]
            yield rows[:, 0] if size == 1 else rows
