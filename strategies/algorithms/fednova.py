"""FedNova (Wang et al., NeurIPS 2020): averages updates after dividing out unequal local work."""

import math
from collections.abc import Collection, Mapping

from strategies.algorithm import Aggregate, Aggregator, ClientRule, Update, Upload
from strategies.parts.combiners import WeightedSums, in_dtype_of
from strategies.settings.schema import setting
from strategies.settings.training import ProximalSettings
from strategies.strategy import FederatedStrategy
from task.common.storage import Tensors
from task.training.plan import Plan


class FedNovaSettings(ProximalSettings):
    server_momentum: float = setting(0.0, "The server's momentum γ.", ge=0, lt=1)
    drop_second_upload: float = setting(
        0.0, "Simulated: the chance that the cumulative update is lost.", ge=0, le=1
    )

    def drop_rates(self) -> dict[str, float]:
        return super().drop_rates() | {"second upload": self.drop_second_upload}


def normaliser(plan: Plan, steps: int) -> float:
    """Return a_i: the total weight that the local solver gave to its gradients."""
    s = a = 0.0
    for _ in range(steps):
        s = plan.momentum * s + 1
        a = (1 - plan.lr * plan.prox_mu) * a + s
    return a


class FedNovaRule(ClientRule[FedNovaSettings]):
    def train(self) -> Update:
        """Upload a_i, then c_i = x - y. Buffers are no gradients, and go as they are."""
        self.learner.load(self.model)
        fit = self.learner.fit(self.plan, self.rng("train"))
        upload = self.learner.weights()
        for name in self.learner.layout.positions:
            upload[name] = self.model[name] - upload[name]
        return Update(fit, upload, scalars={"a": normaliser(self.plan, fit.steps)})


class FedNovaAggregator(Aggregator[FedNovaSettings]):
    """τ_eff = Σ p_i a_i;  G = τ_eff Σ p_i c_i / a_i;  m = γm + G;  x = x - m."""

    scalars = ("a",)
    takes_patches = True

    def __init__(
        self, settings: FedNovaSettings, model: Tensors, buffers: Collection[str], memory: Tensors
    ) -> None:
        super().__init__(settings, model, buffers, memory)
        self._sums = WeightedSums()
        self._sum_n = 0
        self._sum_na = 0.0

    def check(self, scalars: Mapping[str, float], plan: Plan, steps: int) -> None:
        a, expected = _valid_a(scalars), normaliser(plan, steps)
        if not math.isclose(a, expected, rel_tol=1e-9):
            raise ValueError(f"a_i is {a:g}, but {steps} steps give {expected:g}")

    def add(self, samples: int, tensors: Upload, scalars: Mapping[str, float]) -> None:
        a = _valid_a(scalars)
        for name, tensor in tensors.items():
            self._sums.add(name, tensor, samples if name in self.buffers else samples / a)
        self._sum_n += samples
        self._sum_na += samples * a

    def finish(self) -> Aggregate:
        tau_eff, gamma = self._sum_na / self._sum_n, self.settings.server_momentum
        model = self.model | self._sums.means({name: self.model[name] for name in self.buffers})
        momentum = {}
        for name, x in self.model.items():
            if name not in self.buffers:
                m = tau_eff * self._sums.total(name) / self._sum_n
                if gamma:
                    m = momentum[name] = gamma * self.memory.get(name, 0.0) + m
                model[name] = in_dtype_of(x, x - m)
        return Aggregate(model, momentum, {"tau_eff": tau_eff})


def _valid_a(scalars: Mapping[str, float]) -> float:
    a = scalars["a"]
    if not 0 < a < math.inf:
        raise ValueError(f"a_i must be positive and finite, but is {a:g}")
    return a


class FedNova(FederatedStrategy):
    """For clients that do unequal amounts of work. Each uploads a_i, and then c_i."""

    name = "fednova"
    settings_type = FedNovaSettings
    rule_type = FedNovaRule
    aggregator_type = FedNovaAggregator
    two_uploads = True
