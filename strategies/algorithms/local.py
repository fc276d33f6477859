"""Local training."""

from functools import cached_property

from strategies.algorithm import Algorithm
from strategies.parts.client_rules import PartlyPrivate
from strategies.settings.training import MomentumSettings
from strategies.strategy import FederatedStrategy


class AllPrivate(PartlyPrivate[MomentumSettings]):
    @cached_property
    def private(self) -> tuple[str, ...]:
        return (*self.learner.layout.positions, *self.learner.layout.buffers)


class Local(FederatedStrategy):
    """What each client reaches alone, from the same starting weights. No weights leave it."""

    name = "local"
    settings_type = MomentumSettings

    @classmethod
    def parts(cls, settings: MomentumSettings) -> Algorithm:
        return Algorithm(client_rule=AllPrivate)
