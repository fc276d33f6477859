"""Bootstrap intervals for metrics, resampling single samples or whole patients."""

from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np
from numpy.random import Generator

from task.common import Tensor
from task.objectives.tallies import Metrics

Interval = tuple[float, float]

_TAIL = 0.025
FEWEST_RESAMPLES = 100
_USUAL_RESAMPLES = 1000
_MOST_NUMBERS = 40_000_000
_FEWEST_FOR_PERCENTILES = 500
_DEFINED_SHARE = 0.95


def default_resamples(numbers: int) -> int:
    """Take fewer for a large cohort. `numbers` is how many each resample holds."""
    return min(max(_MOST_NUMBERS // numbers, FEWEST_RESAMPLES), _USUAL_RESAMPLES)


def bootstrap(
    measure: Callable[[Tensor], Metrics], groups: Tensor, resamples: int, rng: Generator
) -> tuple[Metrics, dict[str, Interval | None]]:
    """Return the metrics, and their 95% intervals.

    `measure` maps the indices of some samples to their metrics. `groups` numbers each sample's
    patient, from 0 and without gaps.
    """
    metrics = measure(np.arange(len(groups)))
    drawn = [measure(rows) for rows in _resampled(groups, resamples, rng)] if groups.any() else []
    return metrics, {
        name: _interval(value, [own.get(name) for own in drawn]) for name, value in metrics.items()
    }


def _resampled(groups: Tensor, resamples: int, rng: Generator) -> Iterator[Tensor]:
    count, rows = int(groups.max()) + 1, np.arange(len(groups))
    for _ in range(resamples):
        times_drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        yield rows.repeat(times_drawn[groups])


def _interval(value: float | None, drawn: list[float | None]) -> Interval | None:
    known = np.array([own for own in drawn if own is not None])
    if value is None or not drawn or len(known) < _DEFINED_SHARE * len(drawn):
        return None
    if len(drawn) >= _FEWEST_FOR_PERCENTILES:
        low, high = np.quantile(known, [_TAIL, 1 - _TAIL])
        return float(low), float(high)
    # Few resamples give a good standard error, but poor percentiles.
    margin = NormalDist().inv_cdf(1 - _TAIL) * known.std(ddof=1)
    return float(max(value - margin, known.min())), float(min(value + margin, known.max()))
