"""Confidence intervals for a mean over runs, and for a share of samples."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from scipy import stats

CONFIDENCE = 0.95

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the 95% confidence interval. One run gives none."""
    count: int

    @classmethod
    def of(cls, values: Iterable[float | None], overlap: float = 0) -> "Estimate | None":
        """Return Student's interval. `overlap` is as in `variance_of_mean`."""
        known = [value for value in values if value is not None]
        if len(known) < 2:
            return cls(known[0], None, 1) if known else None
        quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(known) - 1))
        margin = quantile * math.sqrt(variance_of_mean(known, overlap))
        return cls(statistics.fmean(known), margin, len(known))


def variance_of_mean(values: list[float], overlap: float = 0) -> float:
    """Return (1 / J + overlap) s² for J runs, as in Nadeau and Bengio (2003).

    `overlap` is 0 for independent runs. For runs that split the same samples in different ways it
    is the held-out samples divided by the others, and no number of runs makes that term smaller.
    """
    return (1 / len(values) + overlap) * statistics.variance(values)


def wilson(share: float, samples: float) -> Interval:
    """Return Wilson's interval. SciPy's takes a whole count, which a mean over seeds is not."""
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = share + z**2 / (2 * samples)
    margin = z * math.sqrt(max(share * (1 - share), 0) / samples + (z / (2 * samples)) ** 2)
    scale = 1 + z**2 / samples
    # Rounding must not leave a share of 0 or 1 outside its own interval.
    low, high = min((centre - margin) / scale, share), max((centre + margin) / scale, share)
    return max(low, 0), min(high, 1)
