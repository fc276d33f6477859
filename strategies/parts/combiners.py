"""Combiners: many updates to one."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np

from strategies.parts.part import Feature, Part
from strategies.protocol.sparse import Masked, SparseRows
from task.common import Tensor, Tensors

# Products of this many entries are added while they are still in the cache.
_CACHED_ENTRIES = 1 << 14


class Combiner(Part, ABC):
    """Takes a round's tensors one at a time, in a fixed order. Each round gets a fresh copy."""

    needs = (Feature.UPLOAD,)
    refuses: ClassVar[tuple[Feature, ...]] = (Feature.MASKS,)
    takes_rows: ClassVar[bool] = False
    """Whether `add` takes an embedding as its changed rows, and not only as a whole array."""

    @abstractmethod
    def add(self, name: str, tensor: Any, weight: float, normaliser: float) -> None:
        """Take in `tensor / normaliser`. The tensor is read-only."""

    @abstractmethod
    def result(self, name: str, scale: float, default: Tensor) -> Tensor:
        """Return `scale` times the combination, and `default` in entries that nobody sent."""


class Mean(Combiner):
    """Σ w_i u_i / Σ w_i, for each entry over the clients that sent it (Chen et al., IJCAI 2025).

    It keeps running sums in float64, so that the server never holds one model per client.
    """

    refuses = ()
    takes_rows = True

    def __init__(self) -> None:
        self._totals: Tensors = {}
        self._weights: dict[str, Any] = defaultdict(float)
        self._origins: Tensors = {}
        self._origin_factors: dict[str, float] = defaultdict(float)

    def add(self, name: str, tensor: Any, weight: float, normaliser: float) -> None:
        factor = weight / normaliser
        if name not in self._totals:
            self._totals[name] = np.zeros(tensor.shape)
        total = self._totals[name]
        if isinstance(tensor, Masked):
            entries = np.flatnonzero(tensor.kept)
            total.reshape(-1)[entries] += np.multiply(tensor.values, factor, dtype=np.float64)
            self._weights[name] += weight * tensor.kept
            return
        self._weights[name] += weight
        if isinstance(tensor, SparseRows):
            change = tensor.values.astype(np.float64)
            if tensor.origin is not None:
                # All the clients have the same origin, which is added once, at the end.
                change -= tensor.origin[tensor.changed]
                self._origins[name] = tensor.origin
                self._origin_factors[name] += factor
            total[tensor.changed] += factor * change
            return
        total, values = total.reshape(-1), tensor.reshape(-1)
        for start in range(0, len(total), _CACHED_ENTRIES):
            part = slice(start, start + _CACHED_ENTRIES)
            total[part] += np.multiply(values[part], factor, dtype=np.float64)

    def result(self, name: str, scale: float, default: Tensor) -> Tensor:
        total, weight = self._totals[name], self._weights[name]
        if name in self._origins:
            factor = self._origin_factors[name]
            total = np.multiply(self._origins[name], factor, dtype=np.float64) + total
        mean = np.array(np.broadcast_to(default, total.shape), np.float64)
        np.divide(total if scale == 1 else scale * total, weight, out=mean, where=weight > 0)
        return mean
