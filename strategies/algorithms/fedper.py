"""FedPer (Arivazhagan et al., 2019): FedAvg on the base, while each head stays with its client."""

from functools import cached_property

from strategies.algorithm import ClientRule, SettingsT, Update
from strategies.algorithms.fedavg import MeanAggregator, train_from
from strategies.settings.schema import setting
from strategies.settings.training import MomentumSettings
from strategies.strategy import FederatedStrategy
from task.common.storage import Tensors


class FedPerSettings(MomentumSettings):
    fedper_head_layers: int = setting(1, "How many of the last layers stay private.", ge=1)


class PartlyPrivateRule(ClientRule[SettingsT]):
    """Trains the whole model, keeps the `private` tensors, and uploads the others."""

    def personal_model(self) -> Tensors:
        return self.model | self.state

    def train(self) -> Update:
        update = train_from(self, self.personal_model())
        shared = {name: t for name, t in update.tensors.items() if name not in self.private}
        return Update(update.fit, shared, state=self.learner.weights(self.private))


class FedPerRule(PartlyPrivateRule[FedPerSettings]):
    @cached_property
    def private(self) -> tuple[str, ...]:
        layout = self.learner.layout
        head = layout.head(self.settings.fedper_head_layers)
        owners = {name.rpartition(".")[0] for name in head}
        return (*head, *(name for name in layout.buffers if name.rpartition(".")[0] in owners))

    def describe(self) -> str:
        return f"FedPer's head: {', '.join(self.private)}."


class FedPer(FederatedStrategy):
    """The heads never meet, so there are personal models and no global one."""

    name = "fedper"
    settings_type = FedPerSettings
    rule_type = FedPerRule
    aggregator_type = MeanAggregator
