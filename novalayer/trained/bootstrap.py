"""Bootstrap intervals for metrics, resampling single samples or whole patients.

The resamples give only a standard error. Their percentiles would be too narrow for a small
cohort, and would close up where it holds no mistake.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator
from scipy import stats

from novalayer.comparison.intervals import CONFIDENCE, Interval, wilson
from task.common import Tensor
from task.metrics import Metrics

FEWEST_RESAMPLES = 100
_USUAL_RESAMPLES = 1000
_MOST_NUMBERS = 40_000_000
_DEFINED_SHARE = 0.95
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Scale:
    """The range of a metric, which shapes its interval."""

    kind: Literal["any", "share", "error", "r2"] = "any"
    """A share lies between 0 and 1, an error above 0, and R² below 1."""
    most_samples: float = math.inf
    """For a share: the most independent samples that it can be worth."""


def default_resamples(numbers: int) -> int:
    """Take fewer for a large cohort. `numbers` is how many each resample holds."""
    return min(max(_MOST_NUMBERS // numbers, FEWEST_RESAMPLES), _USUAL_RESAMPLES)


def bootstrap(
    measure: Callable[[Tensor], Metrics],
    groups: Tensor,
    resamples: int,
    rng: Generator,
    scales: Mapping[str, Scale] | None = None,
) -> tuple[Metrics, dict[str, Interval | None]]:
    """Return the metrics, and their 95% intervals.

    `measure` maps the indices of some samples to their metrics. `groups` numbers each sample's
    patient, from 0 and without gaps.
    """
    metrics, count = measure(np.arange(len(groups))), int(groups.max()) + 1
    drawn = [measure(rows) for rows in _resampled(groups, resamples, rng)] if count > 1 else []
    intervals: dict[str, Interval | None] = dict.fromkeys(metrics)
    for name, value in metrics.items():
        known = np.array([own[name] for own in drawn if own.get(name) is not None])
        if value is not None and len(known) >= _DEFINED_SHARE * resamples:
            intervals[name] = _interval(value, known, count, (scales or {}).get(name, Scale()))
    return metrics, intervals


def _resampled(groups: Tensor, resamples: int, rng: Generator) -> Iterator[Tensor]:
    count, rows = int(groups.max()) + 1, np.arange(len(groups))
    for _ in range(resamples):
        times_drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        yield rows.repeat(times_drawn[groups])


def _interval(value: float, drawn: Tensor, count: int, scale: Scale) -> Interval | None:
    # The bootstrap's variance is too small by (count - 1) / count.
    error = float(drawn.std(ddof=1)) * math.sqrt(count / (count - 1))
    has_spread = error > _ROUNDING * abs(value)
    if scale.kind == "share":
        # The number of samples at which a proportion has this error (Korn and Graubard 1998).
        samples = value * (1 - value) / error**2 if has_spread and 0 < value < 1 else count
        return wilson(value, min(samples, scale.most_samples))
    if not has_spread:
        return None
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * error
    if scale.kind == "error" and value > 0:
        return _on_log_scale(value, margin)
    if scale.kind == "r2" and value < 1:
        low, high = _on_log_scale(1 - value, margin)
        return 1 - high, 1 - low
    return value - margin, value + margin


def _on_log_scale(value: float, margin: float) -> Interval:
    """Reach further up than down, since a small cohort tends to miss the rare large errors."""
    factor = math.exp(min(margin / value, 50))
    return value / factor, value * factor
