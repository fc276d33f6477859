"""FedAvg with fine-tuning: a client's personal model is the global one after local training."""

from strategies.algorithm import ClientRule, Update
from strategies.algorithms.fedavg import MeanAggregator, train_from
from strategies.settings.schema import setting
from strategies.settings.training import MomentumSettings
from strategies.strategy import FederatedStrategy
from task.common.storage import Tensors


class FineTuningSettings(MomentumSettings):
    fedavg_ft_epochs: int = setting(1, "Epochs that turn the global model into a client's.", ge=1)


class FineTuningRule(ClientRule[FineTuningSettings]):
    def train(self) -> Update:
        return train_from(self, self.model)

    def personal_model(self) -> Tensors:
        self.learner.load(self.model)
        self.learner.fit(self.plan.for_epochs(self.settings.fedavg_ft_epochs), self.rng("tune"))
        return self.learner.weights()


class FedAvgFT(FederatedStrategy):
    """Trains as FedAvg does. Fine-tuning happens only to score and to export."""

    name = "fedavg-ft"
    settings_type = FineTuningSettings
    rule_type = FineTuningRule
    aggregator_type = MeanAggregator
