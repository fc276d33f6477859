"""Local training: what each client reaches alone, from the same starting weights."""

from functools import cached_property

from strategies.algorithms.fedavg import MeanAggregator
from strategies.algorithms.fedper import PartlyPrivateRule
from strategies.settings.training import MomentumSettings
from strategies.strategy import FederatedStrategy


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
