"""A new algorithm: FedAdam (Reddi et al., ICLR 2021), in which the server takes an Adam step.

novalayer run --algorithm examples/own_algorithm.py:FedAdam --fedadam-lr 0.005

Selection, checkpoints, reply checks, deployment and the report come with the base class.
"""

import numpy as np

from novalayer.parts import Algorithm, FederatedStrategy, ServerStep, TrainingSettings, setting


class FedAdamSettings(TrainingSettings):
    fedadam_lr: float = setting(0.005, "The server's learning rate.", gt=0)


class Adam(ServerStep):
    """m = 0.9 m + 0.1 g;  v = 0.99 v + 0.01 g²;  x = x - η m / (√v + 0.001)."""

    def __init__(self, lr):
        self.lr = lr

    def apply(self, combined, memory):
        parameters, kept = {}, {}
        for name, x in combined.parameters.items():
            g = combined.gradient(name)
            m = kept[f"m/{name}"] = 0.9 * memory.get(f"m/{name}", 0) + 0.1 * g
            v = kept[f"v/{name}"] = 0.99 * memory.get(f"v/{name}", 0) + 0.01 * g**2
            parameters[name] = x - self.lr * m / (np.sqrt(v) + 1e-3)
        return parameters, kept


class FedAdam(FederatedStrategy):
    name = "fedadam"
    settings_type = FedAdamSettings

    @classmethod
    def parts(cls, settings):
        return Algorithm(server_step=Adam(settings.fedadam_lr))
