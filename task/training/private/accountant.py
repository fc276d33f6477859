"""The ε of DP-SGD, by dp-accounting's privacy loss distributions. Free of torch."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from task.common import SettingsError
from task.training.plan import Plan

GRID = 1e-4
"""The library's default spacing of privacy losses. On any grid its ε is an upper bound."""
_RELATIVE_TOLERANCE = 1e-3
_LEAST_NOISE, _MOST_NOISE = 0.25, 1e5


class Charge(NamedTuple):
    """Steps of the Gaussian mechanism on Poisson samples."""

    rate: float
    noise: float
    """The noise's standard deviation, as a multiple of the clipping norm."""
    steps: int


def sampling_rate(plan: Plan, samples: int) -> float:
    return min(plan.batch_size / max(samples, 1), 1.0)


def epsilon_of(charges: Iterable[Charge], delta: float, grid: float = GRID) -> float:
    """Return the ε of all the charges together."""
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.rate, charge.noise] += charge.steps
    merged = tuple(Charge(rate, noise, count) for (rate, noise), count in sorted((+steps).items()))
    return _composed_epsilon(merged, delta, grid) if merged else 0.0


def has_fallen(epsilon: float, earlier: float) -> bool:
    """Tell whether an ε is below an earlier one, by more than two processors' rounding."""
    return epsilon < earlier * (1 - 1e-4)


@lru_cache(maxsize=1024)
def noise_for(rate: float, steps: int, epsilon: float, delta: float) -> float:
    """Return the least noise, to a thousandth, with which the steps spend at most `epsilon`."""
    accounting = library()

    def suffices(noise: float) -> bool:
        return epsilon_of([Charge(rate, noise, steps)], delta) <= epsilon

    def event(noise: float) -> Any:
        step = accounting.PoissonSampledDpEvent(rate, accounting.GaussianDpEvent(noise))
        return accounting.SelfComposedDpEvent(step, steps)

    # The bracket is sought from above: with little noise the library takes much time and memory.
    low = high = max(2.0, rate * math.sqrt(steps))
    while not suffices(high):
        low, high = high, 2 * high
        if high > _MOST_NOISE:
            raise SettingsError(
                f"No noise gives a dp-epsilon as low as {epsilon:g} in {steps} steps."
            )
    while suffices(low):
        if low <= _LEAST_NOISE:
            return low
        low, high = max(low / math.sqrt(2), _LEAST_NOISE), low
    bracket, tolerance = accounting.ExplicitBracketInterval(low, high), _RELATIVE_TOLERANCE * low
    return float(
        accounting.calibrate_dp_mechanism(
            accounting.pld.PLDAccountant, event, epsilon, delta, bracket, tol=tolerance
        )
    )


def library() -> Any:
    """Import dp-accounting, which is an optional dependency and takes over a second."""
    try:
        import dp_accounting.pld
    except ImportError:
        advice = "In novalayer's folder, run: pip install '.[dp]'"
        raise SettingsError(f"dp-epsilon needs dp-accounting, which is missing. {advice}") from None
    return dp_accounting


@lru_cache(maxsize=1024)
def _composed_epsilon(charges: tuple[Charge, ...], delta: float, grid: float) -> float:
    """Do as `PLDAccountant` does, but without building a step's distribution in every round."""
    total, *others = (_one_step(r, noise, grid).self_compose(steps) for r, noise, steps in charges)
    for losses in others:
        total = total.compose(losses)
    return float(total.get_epsilon_for_delta(delta))


@lru_cache(maxsize=8)  # Each holds megabytes.
def _one_step(rate: float, noise: float, grid: float) -> Any:
    return library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=grid
    )
