"""SCAFFOLD (Karimireddy et al., ICML 2020), which sends a control variate each way.

novalayer run --algorithm examples/scaffold.py:Scaffold
"""

import numpy as np

from novalayer.parts import Algorithm, Auxiliary, ClientRule, Equal, FederatedStrategy, Update


class CorrectedTraining(ClientRule):
    """Step along g - c_i + c. Then send d = (x - y) / (K η) - c, and keep c_i + d."""

    def train(self):
        x, c = self.model, self.auxiliary
        own = {name: self.state.get(name, 0) for name in c}
        self.learner.load(x)
        correction = {name: c[name] - own[name] for name in c}
        fit = self.learner.fit(self.plan, self.rng("train"), correction=correction)
        y, distance = self.learner.weights(), max(fit.steps, 1) * self.plan.lr
        d = {name: (x[name] - y[name]) / distance - c[name] for name in c}
        return Update(fit, y, auxiliary=d, state={name: own[name] + d[name] for name in c})


class ControlVariate(Auxiliary):
    """c = c + Σ d_i / N, where N counts all the clients."""

    def initial(self, parameters):
        return {name: np.zeros_like(x) for name, x in parameters.items()}

    def update(self, current, combined, participation):
        return {name: c + participation * combined[name] for name, c in current.items()}


class Scaffold(FederatedStrategy):
    name = "scaffold"

    @classmethod
    def parts(cls, settings):
        return Algorithm(
            client_rule=CorrectedTraining, weighing=Equal(), auxiliary=ControlVariate()
        )
