"""Coarse bands that each client fits to its own values, and that can still be pooled.

A band's width is a power of two and its edges are multiples of that, so a narrow band always lies
within one wide band.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from task.common import Tensor
from task.objectives.tallies.base import Checked

LARGEST_VALUE = 1e100


class Bands(Checked):
    """Band i starts at (first + i) * 2^exponent."""

    exponent: int = Field(ge=-400, le=400)
    first: int = Field(ge=-(2**32), le=2**32)
    count: int = Field(gt=0, le=64)

    @classmethod
    def around(cls, values: Tensor, most: int) -> "Bands":
        low, high = float(values.min()), float(values.max())
        # The second term keeps the band of a lone value from giving away all its digits.
        width = max((high - low) / most, max(-low, high) / 2**20, 1 / LARGEST_VALUE)
        exponent = math.floor(math.log2(width))
        first, last = (math.floor(math.ldexp(value, -exponent)) for value in (low, high))
        return cls._widened(exponent, first, last, most)

    @classmethod
    def common(cls, parts: Sequence["Bands"], most: int) -> "Bands":
        exponent = max(part.exponent for part in parts)
        first = min(part.first >> (exponent - part.exponent) for part in parts)
        last = max((part.first + part.count - 1) >> (exponent - part.exponent) for part in parts)
        return cls._widened(exponent, first, last, most)

    @classmethod
    def _widened(cls, exponent: int, first: int, last: int, most: int) -> "Bands":
        while last - first >= most:
            exponent, first, last = exponent + 1, first >> 1, last >> 1
        # Pooled bands may be wider than those that a client is allowed to send.
        return cls.model_construct(exponent=exponent, first=first, count=last - first + 1)

    def index(self, values: Tensor) -> Tensor:
        bands: Tensor = np.floor(np.ldexp(values, -self.exponent)).astype(np.int64) - self.first
        # A tiny negative value may underflow to the band of zero.
        return bands.clip(0, self.count - 1)

    def within(self, wider: "Bands") -> Tensor:
        """Return the index of each band among the `wider` ones."""
        shift = min(wider.exponent - self.exponent, 62)
        return (np.arange(self.first, self.first + self.count) >> shift) - wider.first

    def edges(self) -> list[float]:
        return [math.ldexp(self.first + band, self.exponent) for band in range(self.count + 1)]
