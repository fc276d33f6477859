"""Running sums in float64, so that the server never holds one model per client."""

from collections.abc import Mapping

import numpy as np

from strategies.protocol.sparse import Masked, SparseRows
from task.common.storage import Tensor, Tensors

# Products of this many entries are added while they are still in the cache.
_CACHED_ENTRIES = 1 << 14


class WeightedSums:
    """For each entry: Σ weight · value, and Σ weight over those who sent the entry."""

    def __init__(self) -> None:
        self._totals: Tensors = {}
        self._origins: dict[str, tuple[Tensor, float]] = {}
        self._whole_weight: dict[str, float] = {}
        self._entry_weight: Tensors = {}

    def add(self, name: str, tensor: Tensor | Masked | SparseRows, weight: float) -> None:
        shape = tensor.kept.shape if isinstance(tensor, Masked) else tensor.shape
        if name not in self._totals:
            self._totals[name], self._whole_weight[name] = np.zeros(shape), 0.0
        if isinstance(tensor, Masked):
            if name not in self._entry_weight:
                self._entry_weight[name] = np.zeros(shape)
            entries = np.flatnonzero(tensor.kept)
            weighted = np.multiply(tensor.values, weight, dtype=np.float64)
            self._totals[name].reshape(-1)[entries] += weighted
            self._entry_weight[name].reshape(-1)[entries] += weight
        elif isinstance(tensor, SparseRows):
            change = tensor.values.astype(np.float64)
            if tensor.origin is not None:
                # Every client's patch lies on the same origin, which is added once, at the end.
                change -= tensor.origin[tensor.changed]
                self._origins[name] = tensor.origin, self._origins.get(name, (0, 0.0))[1] + weight
            self._totals[name][tensor.changed] += weight * change
            self._whole_weight[name] += weight
        else:
            total, values = self._totals[name].reshape(-1), tensor.reshape(-1)
            for start in range(0, len(total), _CACHED_ENTRIES):
                part = slice(start, start + _CACHED_ENTRIES)
                total[part] += np.multiply(values[part], weight, dtype=np.float64)
            self._whole_weight[name] += weight

    def total(self, name: str) -> Tensor:
        if name not in self._origins:
            return self._totals[name]
        origin, weight = self._origins[name]
        total: Tensor = np.multiply(origin, weight, dtype=np.float64) + self._totals[name]
        return total

    def means(self, current: Mapping[str, Tensor]) -> Tensors:
        """Return each entry's weighted mean, or its `current` value if nobody sent it."""
        means = dict(current)
        for name in means.keys() & self._totals.keys():
            weight = self._entry_weight.get(name, 0.0) + self._whole_weight[name]
            if self._whole_weight[name] > 0:
                mean = self.total(name) / weight
            else:
                mean = current[name].astype(np.float64)
                np.divide(self._totals[name], weight, out=mean, where=weight > 0)
            means[name] = in_dtype_of(current[name], mean)
        return means


def in_dtype_of(like: Tensor, values: Tensor) -> Tensor:
    """Convert `values`, rounding to the nearest if `like` holds whole numbers."""
    return np.asarray(values if like.dtype.kind == "f" else np.rint(values), dtype=like.dtype)
