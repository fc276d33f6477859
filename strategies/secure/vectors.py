"""Tensors as one vector of whole numbers, which add exactly and in any order."""

from collections.abc import Mapping

import numpy as np

from task.common import RefusalError, Tensor, Tensors

SCALE = 2.0**24
# It names no tensor, since that would tell the server where an update is large.
UNFIT = "its update is not finite, or would overflow the secure sum. Training may have diverged"


def to_vector(tensors: Mapping[str, tuple[Tensor, float]], members: int) -> Tensor:
    """Join rint(factor · tensor · 2²⁴), in the order of the names, for a sum over `members`."""
    vector, start = np.empty(sum(t.size for t, _ in tensors.values()), np.int64), 0
    limit = 2.0**62 / members
    for _, (tensor, factor) in sorted(tensors.items()):
        values = np.multiply(tensor.reshape(-1), factor * SCALE, dtype=np.float64)
        if not np.abs(values).max(initial=0) < limit:
            raise RefusalError(UNFIT)
        vector[start : start + tensor.size] = np.rint(values, out=values)
        start += tensor.size
    return vector


def from_vector(vector: Tensor, like: Mapping[str, Tensor]) -> Tensors:
    """Return a sum's tensors in float64, with the names and shapes of `like`."""
    tensors, start = {}, 0
    for name, tensor in sorted(like.items()):
        tensors[name] = (vector[start : start + tensor.size] / SCALE).reshape(tensor.shape)
        start += tensor.size
    return tensors
