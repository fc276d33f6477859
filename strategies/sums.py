"""Running sums in float64, so that the server never holds one model per client."""

from collections.abc import Mapping

import numpy as np

from strategies.masks import Masked
from task.storage import Tensor, Tensors


class WeightedSums:
    """For each entry: Σ weight · value, and Σ weight over those who sent the entry."""

    def __init__(self) -> None:
        self.totals: Tensors = {}
        self._whole_weight: dict[str, float] = {}
        self._entry_weight: Tensors = {}

    def add(self, name: str, tensor: Tensor | Masked, weight: float) -> None:
        shape = tensor.kept.shape if isinstance(tensor, Masked) else tensor.shape
        if name not in self.totals:
            self.totals[name], self._whole_weight[name] = np.zeros(shape), 0.0
        if isinstance(tensor, Masked):
            if name not in self._entry_weight:
                self._entry_weight[name] = np.zeros(shape)
            entries = np.flatnonzero(tensor.kept)
            weighted = np.multiply(tensor.values, weight, dtype=np.float64)
            self.totals[name].reshape(-1)[entries] += weighted
            self._entry_weight[name].reshape(-1)[entries] += weight
        else:
            self.totals[name] += np.multiply(tensor, weight, dtype=np.float64)
            self._whole_weight[name] += weight

    def means(self, current: Mapping[str, Tensor]) -> Tensors:
        """Return each entry's weighted mean, or its `current` value if nobody sent it."""
        means = dict(current)
        for name in means.keys() & self.totals.keys():
            weight = self._entry_weight.get(name, 0.0) + self._whole_weight[name]
            mean = current[name].astype(np.float64)
            np.divide(self.totals[name], weight, out=mean, where=weight > 0)
            means[name] = in_dtype_of(current[name], mean)
        return means


def in_dtype_of(like: Tensor, values: Tensor) -> Tensor:
    """Convert `values`, rounding to the nearest if `like` holds whole numbers."""
    return np.asarray(values if like.dtype.kind == "f" else np.rint(values), dtype=like.dtype)
