"""Local training: what each client reaches alone, from the same starting weights."""

from functools import cached_property

from strategies.base import FederatedStrategy
from strategies.fedavg import MeanAggregator
from strategies.fedper import PartlyPrivateRule
from strategies.settings.training import MomentumSettings


class LocalRule(PartlyPrivateRule[MomentumSettings]):
    @cached_property
    def private(self) -> tuple[str, ...]:
        return (*self.learner.layout.positions, *self.learner.layout.buffers)


class Local(FederatedStrategy):
    """No weights leave a client."""

    name = "local"
    settings_type = MomentumSettings
    rule_type = LocalRule
    aggregator_type = MeanAggregator
