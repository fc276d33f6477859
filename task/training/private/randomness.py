"""DP-SGD's batches and noise, from a cryptographic generator."""

import math

import numpy as np
import torch

from task.common import Tensor
from task.common.keystream import Keystream

_AT_ONCE = 1 << 13  # They stay in the cache.


class SecretRandomness(Keystream):
    def poisson_sample(self, samples: int, rate: float) -> Tensor:
        """Return the rows of a batch that holds each with the chance `rate`."""
        return np.flatnonzero(self._uniform(samples) <= rate)

    def normal(self, count: int) -> torch.Tensor:
        """Draw in float64 by Box and Muller's method, whose tails then reach 8.5."""
        drawn = torch.empty(2, -(-count // 2), dtype=torch.float64)
        for pair in drawn.split(_AT_ONCE, dim=1):
            u, v = torch.from_numpy(self._uniform(pair.numel())).view(2, -1)
            radius, angle = u.log_().mul_(-2).sqrt_(), v.mul_(2 * math.pi)
            torch.mul(radius, angle.cos(), out=pair[0])
            torch.mul(radius, angle.sin_(), out=pair[1])
        return drawn.view(-1)[:count]

    def _uniform(self, count: int) -> Tensor:
        """Return multiples of 2⁻⁵³ in (0, 1]."""
        uniform = (self.words(count) >> 11).view(np.int64).astype(np.float64)
        uniform += 1
        uniform *= 2.0**-53
        return uniform
