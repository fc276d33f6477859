"""Who trains in a round."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A client that is connected and has data."""

    id: str
    samples: int
    times_selected: int
    last_loss: float | None
    """Its training loss in the last round that accepted it."""


Selector = Callable[[int, Sequence[Candidate], int, np.random.Generator], Iterable[str]]
"""Maps (round, candidates, count, rng) to the ids that train."""


def uniform(
    round: int, candidates: Sequence[Candidate], count: int, rng: np.random.Generator
) -> list[str]:
    return [candidates[i].id for i in rng.permutation(len(candidates))[:count]]


def by_size(
    round: int, candidates: Sequence[Candidate], count: int, rng: np.random.Generator
) -> list[str]:
    sizes = np.array([candidate.samples for candidate in candidates], np.float64)
    drawn = rng.choice(len(candidates), count, replace=False, p=sizes / sizes.sum())
    return [candidates[i].id for i in drawn]


def _lowest(key: Callable[[Candidate], float]) -> Selector:
    def select(
        round: int, candidates: Sequence[Candidate], count: int, rng: np.random.Generator
    ) -> list[str]:
        shuffled = [candidates[i] for i in rng.permutation(len(candidates))]
        return [candidate.id for candidate in sorted(shuffled, key=key)[:count]]

    return select


def _loss_rank(candidate: Candidate) -> float:
    """Try each client once. One that never gave a loss comes last, or it would hold its place."""
    if candidate.last_loss is None:
        return math.inf if candidate.times_selected else -math.inf
    return -candidate.last_loss


SELECTORS: dict[str, Selector] = {
    "uniform": uniform,
    "size": by_size,
    "least-selected": _lowest(lambda candidate: candidate.times_selected),
    "highest-loss": _lowest(_loss_rank),
}
