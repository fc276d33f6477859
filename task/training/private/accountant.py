"""The ε of DP-SGD, by dp-accounting's privacy loss distributions. Free of torch."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from task.common import SettingsError
from task.training.plan import Plan

# The library rounds each loss upwards on this grid, so its ε is an upper bound.
_GRID = 1e-3
_TOLERANCE = 1.002
_LEAST_NOISE, _MOST_NOISE = 0.25, 1e5


class Charge(NamedTuple):
    """Steps of the Gaussian mechanism on Poisson samples."""

    rate: float
    noise: float
    """The noise's deviation, as a multiple of the clipping norm."""
    steps: int


def sampling_rate(plan: Plan, samples: int) -> float:
    return min(plan.batch_size / max(samples, 1), 1.0)


def epsilon_of(charges: Iterable[Charge], delta: float) -> float:
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.rate, charge.noise] += charge.steps
    total = None
    for (rate, noise), count in sorted((+steps).items()):
        losses = _one_step(rate, noise).self_compose(count)
        total = losses if total is None else total.compose(losses)
    return float(total.get_epsilon_for_delta(delta)) if total else 0.0


@lru_cache(maxsize=64)
def noise_for(rate: float, steps: int, epsilon: float, delta: float) -> float:
    """Return nearly the least noise with which the steps spend at most `epsilon`."""

    def suffices(noise: float) -> bool:
        return epsilon_of([Charge(rate, noise, steps)], delta) <= epsilon

    low, high = 2.0, 2.0
    while not suffices(high):
        low, high = high, 2 * high
        if high > _MOST_NOISE:
            raise SettingsError(
                f"No noise gives a dp-epsilon as low as {epsilon:g} in {steps} steps."
            )
    # From above, because little noise takes the library long.
    while low == high or suffices(low):
        if low <= _LEAST_NOISE:
            return low
        low, high = low / math.sqrt(2), low
    while high > low * _TOLERANCE:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def library() -> Any:
    try:
        from dp_accounting.pld import privacy_loss_distribution
    except ImportError:
        advice = "In novalayer's folder, run: pip install '.[dp]'"
        raise SettingsError(f"dp-epsilon needs dp-accounting, which is missing. {advice}") from None
    return privacy_loss_distribution


@lru_cache(maxsize=64)
def _one_step(rate: float, noise: float) -> Any:
    options = {"sampling_prob": rate, "value_discretization_interval": _GRID}
    return library().from_gaussian_mechanism(noise, **options)
