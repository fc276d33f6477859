"""Ditto (Li et al., ICML 2021): FedAvg, and a personal v that minimises loss + λ/2 · ‖v - x‖²."""

from dataclasses import replace

from strategies.algorithm import ClientRule, Update
from strategies.algorithms.fedavg import MeanAggregator, train_from
from strategies.settings.schema import setting
from strategies.settings.training import MomentumSettings
from strategies.strategy import FederatedStrategy
from task.common.storage import Tensors


class DittoSettings(MomentumSettings):
    ditto_lambda: float = setting(0.1, "The pull of a personal model to the global one.", ge=0)


class DittoRule(ClientRule[DittoSettings]):
    def personal_model(self) -> Tensors | None:
        return self.state or None

    def train(self) -> Update:
        update, pulled = train_from(self, self.model), self.settings.ditto_lambda
        self.learner.load(self.state or self.model)
        own = self.learner.fit(
            replace(self.plan, prox_mu=pulled), self.rng("personal"), anchor=self.model
        )
        return replace(
            update, state=self.learner.weights(), details={"personal_train_loss": own.loss}
        )


class Ditto(FederatedStrategy):
    """Each client does its local work twice: once for the global model, and once for its own."""

    name = "ditto"
    settings_type = DittoSettings
    rule_type = DittoRule
    aggregator_type = MeanAggregator
