"""FedAvg (McMahan et al., AISTATS 2017): x = Σ p_i y_i, with p_i = n_i / Σ n_j."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from strategies.algorithm import Aggregate, Aggregator, ClientRule, Update, Upload
from strategies.parts.combiners import WeightedSums
from strategies.settings.training import MomentumSettings, TrainingSettings
from strategies.strategy import FederatedStrategy
from task.common.storage import Tensors


def train_from(rule: ClientRule[Any], start: Tensors) -> Update:
    """Do the round's local work, and upload the resulting weights."""
    rule.learner.load(start)
    fit = rule.learner.fit(rule.plan, rule.rng("train"))
    return Update(fit, rule.learner.weights())


class FedAvgRule(ClientRule[TrainingSettings]):
    def train(self) -> Update:
        return train_from(self, self.model)


class MeanAggregator(Aggregator[TrainingSettings]):
    """Each entry becomes the mean, weighted by sample count, over the clients that sent it."""

    takes_weights = True
    takes_patches = True

    @cached_property
    def _sums(self) -> WeightedSums:
        return WeightedSums()

    def add(self, samples: int, tensors: Upload, scalars: Mapping[str, float]) -> None:
        for name, tensor in tensors.items():
            self._sums.add(name, tensor, samples)

    def finish(self) -> Aggregate:
        return Aggregate(self._sums.means(self.model))


class FedAvg(FederatedStrategy):
    """Averages the clients' models, weighted by their sample counts."""

    name = "fedavg"
    settings_type = MomentumSettings
    rule_type = FedAvgRule
    aggregator_type = MeanAggregator
