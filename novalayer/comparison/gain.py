"""The gain of one algorithm over another, with an interval that counts each sample once.

Chance enters twice: in training, and in which patients there are to score. Runs that split the
data anew show both, though less than in full. Seeds on a fixed test set show only the first.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from scipy import stats

from novalayer.comparison.intervals import CONFIDENCE, variance_of_mean

# With fewer clients, their spread says less about the samples' noise than the bound for accuracy.
_MANY_CLIENTS = 10


@dataclass(frozen=True)
class Scores:
    """Each client's score on its held-out samples, in one run."""

    clients: Mapping[str, float]
    samples: Mapping[str, int]
    """How many each client was scored on."""


@dataclass(frozen=True)
class Sampling:
    """How the runs' held-out samples and scores come about."""

    overlap: float | None
    """The held-out samples divided by the others. `None` if every run holds out the same ones."""
    is_share: bool = False
    """Whether scores move in steps of about one sample, between 0 and 1."""
    is_mean_of_rows: bool = False
    """Whether a score is the mean of independent values between 0 and 1, as accuracy is."""


class Obstacle(Enum):
    """Why a gain has no interval."""

    NO_PAIR = auto()
    ONE_RUN = auto()
    ONE_CLIENT = auto()


@dataclass(frozen=True)
class Gain:
    """The first algorithm's score minus the second's, within clients and weighted by samples."""

    runs: int
    mean: float | None = None
    margin: float | None = None
    obstacle: Obstacle | None = None

    def least(self, sign: int) -> float:
        """Return the worse end of the interval, so that above 0 is a gain that is shown."""
        if self.mean is None or self.margin is None:
            return -math.inf
        return sign * self.mean - self.margin


Pair = tuple[Scores, Scores]


def estimate_gain(pairs: Sequence[Pair], sampling: Sampling, comparisons: int) -> Gain:
    """Return an interval that holds for all of `comparisons` gains at once (Bonferroni).

    The two runs of a pair were scored on the same samples.
    """
    pairs = [pair for pair in pairs if _common_clients(pair)]
    if not pairs:
        return Gain(0, obstacle=Obstacle.NO_PAIR)
    differences = list(map(_difference, pairs))
    mean = statistics.fmean(differences)
    if len(pairs) == 1:
        return Gain(1, mean, None, Obstacle.ONE_RUN)

    variance = variance_of_mean(differences, sampling.overlap or 0)
    freedom = len(pairs) - 1.0
    if sampling.overlap is None:
        noise = _noise_of_fixed_samples(pairs, sampling)
        if noise is None:
            return Gain(len(pairs), mean, None, Obstacle.ONE_CLIENT)
        variance, freedom = _welch_sum((variance, freedom), noise)
    elif sampling.is_share:
        # A lead of one sample in every split has no spread. Leading by d takes a share d of the
        # samples on which the two differ, and that much noise is there at least.
        held_out = statistics.fmean(_by_client(pair)[1].sum() for pair in pairs)
        everyone = held_out * (1 + 1 / sampling.overlap)
        least = abs(mean) * (1 - abs(mean)) / min(everyone, held_out * len(pairs))
        variance = max(variance, least)
    quantile = float(stats.t.isf((1 - CONFIDENCE) / (2 * comparisons), freedom))
    return Gain(len(pairs), mean, quantile * math.sqrt(variance))


def _common_clients(pair: Pair) -> list[str]:
    return [client for client in pair[0].clients if client in pair[1].clients]


def _by_client(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """Return each client's difference, and its number of samples."""
    (ours, theirs), clients = pair, _common_clients(pair)
    differences = [ours.clients[client] - theirs.clients[client] for client in clients]
    return np.array(differences), np.array([ours.samples[client] for client in clients])


def _difference(pair: Pair) -> float:
    """Return the mean of the clients' differences, weighted by their samples.

    A pooled score would also reward knowing how common a class is at each client.
    """
    differences, samples = _by_client(pair)
    return float(np.average(differences, weights=samples))


def _noise_of_fixed_samples(
    pairs: Sequence[Pair], sampling: Sampling
) -> tuple[float, float] | None:
    """Return the variance that another draw of the test samples adds, and its degrees of freedom.

    It is that of a single run, since repeating a run on the same samples does not reduce it.
    """
    clients = min(len(_common_clients(pair)) for pair in pairs)
    if sampling.is_mean_of_rows and clients < _MANY_CLIENTS:
        return statistics.fmean(map(_most_variance_of_rows, pairs)), math.inf
    if clients < 2:
        return None
    return statistics.fmean(map(_variance_between_clients, pairs)), clients - 1


def _most_variance_of_rows(pair: Pair) -> float:
    """Return McNemar's variance if the two models differ on as many samples as they can."""
    total = most = 0.0
    for client in _common_clients(pair):
        both, samples = sum(run.clients[client] for run in pair), pair[0].samples[client]
        most += samples * min(both, 2 - both)
        total += samples
    return max(most / total - _difference(pair) ** 2, 0) / total


def _variance_between_clients(pair: Pair) -> float:
    """Each client's samples are other patients, so their differences are independent."""
    differences, samples = _by_client(pair)
    weights = samples / samples.sum()
    squares = (differences - weights @ differences) ** 2
    if_alike = weights @ squares / (len(weights) - 1)
    # The sandwich estimate (HC2) allows for a large client whose samples are noisier.
    if_unlike = (weights**2 / (1 - weights)) @ squares
    return float(max(if_alike, if_unlike))


def _welch_sum(*parts: tuple[float, float]) -> tuple[float, float]:
    """Add variances, each with its degrees of freedom, as Welch and Satterthwaite do."""
    total = sum(variance for variance, _ in parts)
    spread = sum((variance / total) ** 2 / freedom for variance, freedom in parts) if total else 0
    return total, 1 / spread if spread else math.inf
