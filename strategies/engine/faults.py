"""Simulated faults, drawn from the seed alone, so that every algorithm meets the same ones."""

from dataclasses import dataclass

from strategies.settings.training import TrainingSettings
from task.common.seeds import derive_rng


@dataclass(frozen=True)
class Faults:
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
