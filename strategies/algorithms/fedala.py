"""FedALA: adaptive local aggregation."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property
from statistics import pstdev
from typing import TYPE_CHECKING

import numpy as np

from strategies.parts.algorithm import Algorithm
from strategies.parts.client_rules import Update
from strategies.parts.logit_adjustment import LogitAdjusted
from strategies.strategy import FederatedStrategy
from task.common import RefusalError, Tensor, Tensors
from task.config.declarations import setting
from task.config.training_settings import LogitAdjustmentSettings, MomentumSettings

if TYPE_CHECKING:
    from task.training.learner import Learner

_WINDOW, _STEADY, _MOST_PASSES = 10, 0.1, 100
# The prefix of W in the client's state. The dot keeps it apart from the model's own names.
_BLEND = ".blend/"


class FedAlaSettings(LogitAdjustmentSettings, MomentumSettings):
    """FedALA's settings."""

    fedala_tensors: int = setting(2, "How many of the last parameter tensors are blended.", ge=1)
    fedala_share: float = setting(
        0.8, "The share of a client's samples that the blend is learned on.", gt=0, le=1
    )
    fedala_rate: float = setting(1.0, "The learning rate of the blend's weights.", gt=0)


def learn_blend(
    learner: "Learner",
    own: Tensors,
    blend: Tensors,
    batches: Sequence[Tensor],
    rate: float,
    is_done: Callable[[list[float]], bool],
    rng: np.random.Generator,
) -> tuple[Tensors, int]:
    """Learn W, and leave the learner's model with the blended tensors T = L + W (x - L).

    Args:
        learner: Holds the global model x.
        own: The client's last trained tensors L.
        blend: The W to start from.
        batches: The rows of each batch in one pass.
        rate: The learning rate of W.
        is_done: Is asked after each pass, with every pass's last loss so far.
        rng: Seeds any randomness of the model.

    Returns:
        W, and the number of passes.
    """
    import torch

    t = {name: learner.model.get_parameter(name).detach() for name in own}
    local, w = ({name: learner.on_device(of[name]) for name in own} for of in (own, blend))
    gap = {name: t[name] - local[name] for name in own}
    for name in own:
        torch.addcmul(local[name], w[name], gap[name], out=t[name])
    losses: list[float] = []
    with learner.frozen_base(own, rng) as head:
        while len(batches[0]) and not (losses and is_done(losses)):
            for rows in batches:
                _, loss, gradients = head.on_rows(rows)
                for name, gradient in gradients.items():
                    w[name].addcmul_(gradient.to_dense(), gap[name], value=-rate).clamp_(0, 1)
                    torch.addcmul(local[name], w[name], gap[name], out=t[name])
            losses.append(float(loss.detach()))
    return {name: weights.cpu().numpy() for name, weights in w.items()}, len(losses)


def has_settled(losses: list[float]) -> bool:
    """Tell from each pass's last loss whether the first blend has had enough passes."""
    if len(losses) == _MOST_PASSES or not math.isfinite(losses[-1]):
        return True
    return len(losses) > _WINDOW and pstdev(losses[-_WINDOW:]) < _STEADY


class FedAlaRule(LogitAdjusted[FedAlaSettings]):
    """FedALA's client. Its state is L, W and the buffers."""

    personal_needs_state = True

    @cached_property
    def private(self) -> tuple[str, ...]:
        return self.learner.layout.buffers

    def describe(self) -> str:
        wanted, count = self.settings.fedala_tensors, len(self._trained)
        if wanted > count:
            raise RefusalError(f"fedala-tensors is {wanted}, but the model trains only {count}")
        return f"FedALA blends {', '.join(self._top)}.{super().describe()}"

    def personal_model(self) -> Tensors:
        return self._blended[0]

    def train(self) -> Update:
        start, blend, passes = self._blended
        self.learner.load(start)
        fit = self.learner.fit(self.plan, self.rng("train"))
        y = self.learner.weights()
        state = {name: y[name] for name in (*self._top, *self.private)}
        state |= {_BLEND + name: w for name, w in blend.items()}
        shared = {name: tensor for name, tensor in y.items() if name not in self.private}
        shared, start = map(self.without_prior, (shared, start))
        return Update(fit, shared, state=state, details={"blend_passes": passes}, start=start)

    @cached_property
    def _blended(self) -> tuple[Tensors, Tensors, int]:
        """The personal model, its weights W, and the passes that learning W took."""
        model = self.with_prior(self.model)
        if not self.state:
            return model, {}, 0
        learner, settings = self.learner, self.settings
        learner.load(model | {name: self.state[name] for name in self.private})
        own = {name: self.state[name] for name in self._top}
        blend = {n: self.state.get(_BLEND + n, np.ones_like(t)) for n, t in own.items()}
        is_first = _BLEND + self._top[0] not in self.state
        rng, size = self.rng("blend"), int(Fraction(str(settings.fedala_share)) * learner.samples)
        first = int(rng.integers(learner.samples - size, endpoint=True))
        batches = np.split(first + np.arange(size), range(0, size, settings.batch_size)[1:])
        is_done = has_settled if is_first else lambda _: True
        blend, passes = learn_blend(
            learner, own, blend, batches, settings.fedala_rate, is_done, rng
        )
        return learner.weights(), blend, passes

    @cached_property
    def _trained(self) -> list[str]:
        return [name for name, p in self.learner.model.named_parameters() if p.requires_grad]

    @cached_property
    def _top(self) -> list[str]:
        return self._trained[-self.settings.fedala_tensors :]


class FedALA(FederatedStrategy):
    """Each client learns, entry by entry, how much of the global model to take in.

    With its last trained model L, a client's last `fedala-tensors` parameters become T. The others
    are the global model's. W starts at 1, and each batch updates it:

        T = L + W (x - L)
        W = clip(W - fedala-rate · ∂loss/∂T · (x - L), 0, 1)

    W is learned in one pass over a random contiguous run of `fedala-share` of the samples. The
    first time it takes 11 to 100 passes, until the last batches' losses of ten passes have a
    standard deviation under 0.1. Meanwhile only BatchNorm is in training mode.

    The blend is the personal model. The client trains all of it, and the server takes
    x = Σ p_i y_i. Buffers stay at the client. Unlike in PFLlib, a client that is not selected keeps
    its W.

    Source: Zhang et al., AAAI 2023, in the form that PFLlib gives it.
    """

    name = "fedala"
    settings_type = FedAlaSettings

    @classmethod
    def parts(cls, settings: FedAlaSettings) -> Algorithm:
        return Algorithm(client_rule=FedAlaRule)
