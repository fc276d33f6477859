"""A new algorithm: FedAdam (Reddi et al., ICLR 2021), in which the server takes an Adam step.

novalayer run --algorithm examples/own_algorithm.py:FedAdam --fedadam-lr 0.005

Selection, checkpoints, reply checks, deployment and the report come with the base class.
"""

import numpy as np

from novalayer.provisional import (
    Aggregate,
    FedAvgRule,
    FederatedStrategy,
    MeanAggregator,
    TrainingSettings,
    setting,
)


class FedAdamSettings(TrainingSettings):
    fedadam_lr: float = setting(0.005, "The server's learning rate.", gt=0)


class FedAdamAggregator(MeanAggregator):
    """Δ = mean(y) - x;  m = 0.9 m + 0.1 Δ;  v = 0.99 v + 0.01 Δ²;  x = x + η m / (√v + 0.001)."""

    settings: FedAdamSettings

    def finish(self) -> Aggregate:
        model, memory = super().finish().model, {}
        for name, x in self.model.items():
            if name not in self.buffers:
                delta = model[name] - x
                m = memory[f"m/{name}"] = 0.9 * self.memory.get(f"m/{name}", 0) + 0.1 * delta
                v = memory[f"v/{name}"] = 0.99 * self.memory.get(f"v/{name}", 0) + 0.01 * delta**2
                model[name] = x + self.settings.fedadam_lr * m / (np.sqrt(v) + 1e-3)
        return Aggregate(model, memory)


class FedAdam(FederatedStrategy):
    name = "fedadam"
    settings_type = FedAdamSettings
    rule_type = FedAvgRule
    aggregator_type = FedAdamAggregator
