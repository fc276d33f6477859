"""Collects a small result of every batch in one block of memory.

Kept one by one, such results lie between the batches' large blocks, which malloc then cannot
reuse. Memory would grow as if the batches themselves were kept.
"""

import torch

from task.common import RefusalError


class RowBuffer:
    def __init__(self) -> None:
        self._buffer, self._count = torch.empty(0), 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: torch.Tensor) -> None:
        """Append along the first axis. A single number is one row."""
        rows = torch.atleast_1d(rows)
        if self._count and rows.shape[1:] != self._buffer.shape[1:]:
            raise RefusalError("the model's outputs or the targets differ in shape between batches")
        end = self._count + len(rows)
        if end > len(self._buffer):
            grown = rows.new_empty(2 * end, *rows.shape[1:])
            if self._count:
                grown[: self._count] = self.rows
            self._buffer = grown
        self._buffer[self._count : end] = rows
        self._count = end

    @property
    def rows(self) -> torch.Tensor:
        return self._buffer[: self._count]
