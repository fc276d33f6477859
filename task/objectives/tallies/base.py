"""What all tallies share: their base class, and arrays of counts as short text."""

import binascii
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from task.common import Tensor

Metrics = dict[str, float | None]
Share = Annotated[float, Field(ge=0, le=1)]
# The longest array, the bins of 20 classes, takes 437,000 characters.
Packed = Annotated[str, Field(max_length=450_000)]

_DTYPES: dict[str, np.dtype[Any]] = {width: np.dtype(f"<u{width}") for width in "124"}


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class BaseTally(Checked):
    samples: int = Field(gt=0, lt=2**31)

    @property
    def form(self) -> Hashable:
        """Tallies can be pooled if they agree in this."""
        return type(self)

    @classmethod
    @abstractmethod
    def metrics(cls, tallies: Sequence[Self]) -> Metrics:
        """Pool one or more tallies of one form."""

    @abstractmethod
    def aggregates(self, fewest: int) -> "BaseTally":
        """Return it without histograms, and without what rests on under `fewest` samples."""

    @classmethod
    def plots(cls, tallies: Sequence[Self]) -> dict[str, Any]:
        return {}


class Cells(Checked):
    """A histogram that leaves out its empty cells."""

    keys: Packed
    counts: Packed

    @classmethod
    def of(cls, dense: Tensor) -> Self:
        [keys] = dense.nonzero()
        return cls(keys=pack(keys), counts=pack(dense[keys]))

    def dense(self, size: int) -> Tensor:
        keys, counts = unpack(self.keys), unpack(self.counts)
        require(len(keys) == len(counts), "each cell needs one count")
        is_rising = not np.count_nonzero(keys[1:] <= keys[:-1])
        require(is_rising and (not len(keys) or keys[-1] < size), "its cells are out of place")
        dense = np.zeros(size, np.int64)
        dense[keys] = counts
        return dense


def summed(histograms: Iterable[Cells], size: int) -> Tensor:
    total = np.zeros(size, np.int64)
    for cells in histograms:
        total[unpack(cells.keys)] += unpack(cells.counts)
    return total


def listed(square: Tensor) -> list[list[int]]:
    """Return the row, the column and the count of each cell that is not empty."""
    cells: list[list[int]] = np.column_stack([*square.nonzero(), square[square > 0]]).tolist()
    return cells


def pack(values: Tensor) -> str:
    """Write whole numbers from 0 to 2³² - 1 as the bytes that each takes, and then base64."""
    width = str(np.min_scalar_type(values.max(initial=0)).itemsize)
    data = values.astype(_DTYPES[width]).tobytes()
    return width + binascii.b2a_base64(data, newline=False).decode()


def unpack(*texts: str) -> Tensor:
    """Read what `pack` wrote. Several arrays are joined."""
    parts = []
    for text in texts:
        require(text[:1] in _DTYPES, "an array does not start with its width")
        data = binascii.a2b_base64(text[1:], strict_mode=True)
        parts.append(np.frombuffer(data, _DTYPES[text[0]]))
    return np.concatenate(parts, dtype=np.int64)


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def weighted_mean(pairs: Iterable[tuple[float | None, int]]) -> float | None:
    """Return the mean of the values that are defined, each with its weight."""
    known = [(value, weight) for value, weight in pairs if value is not None]
    total = sum(weight for _, weight in known)
    return finite(sum(value * (weight / total) for value, weight in known)) if known else None
