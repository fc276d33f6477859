"""Who trains in a round, and which simulated faults await them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator as Rng

from strategies.engine.federation import Federation
from strategies.engine.state import id_order
from strategies.protocol.reasons import Cause, Reason
from strategies.settings.training import TrainingSettings
from task.common import SettingsError, derive_rng


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A client that is connected and has data."""

    id: str
    samples: int
    times_selected: int
    last_loss: float | None
    """Its training loss in the last round that accepted it."""


Candidates = Sequence[Candidate]
Selector = Callable[[int, Candidates, int, Rng], Iterable[str]]
"""Maps (round, candidates, count, rng) to the ids that train."""


def _by_size(round: int, candidates: Candidates, count: int, rng: Rng) -> list[str]:
    sizes = np.array([candidate.samples for candidate in candidates], np.float64)
    drawn = rng.choice(len(candidates), count, replace=False, p=sizes / sizes.sum())
    return [candidates[i].id for i in drawn]


def _lowest(
    key: Callable[[Candidate], float], round: int, candidates: Candidates, count: int, rng: Rng
) -> list[str]:
    """Take the candidates with the lowest `key`, and break ties at random."""
    shuffled = [candidates[i] for i in rng.permutation(len(candidates))]
    return [candidate.id for candidate in sorted(shuffled, key=key)[:count]]


def _loss_rank(candidate: Candidate) -> float:
    """Try each client once. One that never gave a loss comes last, or it would hold its place."""
    if candidate.last_loss is None:
        return math.inf if candidate.times_selected else -math.inf
    return -candidate.last_loss


SELECTORS: dict[str, Selector] = {
    "uniform": partial(_lowest, lambda _candidate: 0),
    "size": _by_size,
    "least-selected": partial(_lowest, lambda candidate: candidate.times_selected),
    "highest-loss": partial(_lowest, _loss_rank),
}


@dataclass(frozen=True)
class Faults:
    """Simulated faults, drawn from the seed alone, so that all algorithms meet the same ones."""

    settings: TrainingSettings
    round: int

    def is_available(self, client: str) -> bool:
        return self._happens(self.settings.availability, "available", client)

    def link_is_bad(self, client: str, was_bad: bool) -> bool:
        """Take one step of the client's Gilbert-Elliott chain."""
        if was_bad:
            return not self._happens(self.settings.burst_end, "burst", client)
        return self._happens(self.settings.burst_start, "burst", client)

    def first_loss(self, client: str, bad_link: bool) -> str | None:
        """Return the first of the round's messages that is lost, if any is."""
        for message, rate in self.settings.drop_rates().items():
            if self._happens(self.settings.burst_drop if bad_link else rate, message, client):
                return message
        return None

    def _happens(self, chance: float, purpose: str, client: str) -> bool:
        if chance in (0, 1):
            return bool(chance)
        rng = derive_rng(self.settings.seed, f"fault: {purpose}", self.round, client)
        return rng.random() < chance


class Selection:
    """One round's choice of clients, and the simulated faults that await them."""

    def __init__(self, federation: Federation, round: int, select: Selector) -> None:
        settings, clients = federation.settings, federation.state.progress.clients
        self.federation, self.round, self._clients = federation, round, clients
        self.online = federation.roster.online()
        self.dropped: dict[str, Reason] = {}
        faults, candidates = Faults(settings, round), []
        for client in sorted(clients, key=id_order):
            record = clients[client]
            record.bad_link = faults.link_is_bad(client, record.bad_link)
            if client not in self.online:
                self.dropped[client] = Reason(Cause.NOT_CONNECTED)
            elif not record.samples:
                self.dropped[client] = Reason(Cause.NO_SAMPLES)
            elif faults.is_available(client):
                known = record.model_dump(include={"samples", "times_selected", "last_loss"})
                candidates.append(Candidate(id=client, **known))

        wanted = settings.count(len(clients))
        count = min(wanted, len(candidates))
        # The places that stay empty only because of simulated unavailability.
        self.unavailable = min(len(clients) - len(self.dropped), wanted) - count
        rng = derive_rng(settings.seed, "selection", round)
        chosen = set(map(str, select(round, candidates, count, rng) if count else ()))
        for stranger in sorted(chosen - {candidate.id for candidate in candidates}):
            raise SettingsError(f"select chose {stranger}, which is not a candidate.")
        self.chosen = self.largest_first(chosen)
        self.simulated_loss = {c: faults.first_loss(c, clients[c].bad_link) for c in self.chosen}
        for client in self.chosen:
            clients[client].times_selected += 1
            if self.simulated_loss[client] == "broadcast":
                self.dropped[client] = Reason(Cause.SIMULATED, "broadcast")

    def largest_first(self, clients: Iterable[str]) -> list[str]:
        return sorted(clients, key=lambda c: (-self._clients[c].samples, id_order(c)))
