"""FLAYER: personal heads, a learning rate for each block, and masked uploads.

The class `FLAYER`, at the end, describes the five steps that the other docstrings refer to.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from strategies.parts.algorithm import Algorithm
from strategies.parts.client_rules import ClientRule, Update
from strategies.parts.encodings import Encoding, keep_most_changed
from strategies.parts.features import Feature
from strategies.parts.logit_adjustment import LogitAdjusted
from strategies.protocol.messages import Details
from strategies.protocol.sparse import Masked, dense, entries_sent
from strategies.strategy import FederatedStrategy
from task.common import RefusalError, Tensor, Tensors
from task.config.declarations import setting
from task.config.flat_values import TextList
from task.config.plan import Fit, Plan
from task.config.training_settings import LogitAdjustmentSettings

HEAD_SLOWDOWN = 5
_NORM_FLOOR = 1e-8
_MIXING_UNDER_DP = 0.5  # A client's accuracy is not noised, so under DP it must not steer.
# A key of the client's state. The dot keeps it apart from the model's own names.
MIXING_WEIGHT = ".mixing_weight"


class FlayerSettings(LogitAdjustmentSettings):
    """FLAYER's settings."""

    flayer_head_layers: int = setting(
        1, "How many of the last layers form the head.", auto="2 for resnet18, else 1.", ge=1
    )
    flayer_blocks: TextList = setting(
        (),
        "The modules that each get a rate. Without any, the model's top-level children.",
        form="module names such as features.0,features.3,classifier",
    )
    flayer_mixing: Literal["train-accuracy", "test-accuracy", "none"] = setting(
        "train-accuracy",
        "The weight of a client's own head. test-accuracy lets test labels steer training.",
    )
    flayer_head_epochs: int = setting(
        1, "Epochs that fit the head before training.", auto="0 for masks, else 1.", ge=0
    )
    flayer_rates: Literal["per-block", "uniform"] = setting(
        "per-block", "Whether each block gets its own rate."
    )
    flayer_gain: float = setting(
        1.0,
        "Scales the middle blocks' rates.",
        auto="20 for cnn (2 on digits and on your own images) with sgd, else 1.",
        gt=0,
    )
    flayer_mask: Literal["kernels", "all", "none"] = setting(
        "kernels",
        "What is masked: kernels and vectors, every tensor but the head's, or nothing.",
        auto="kernels if combine is mean, else none.",
    )
    flayer_prior: float = setting(0.0, "Another name for logit-adjustment.", ge=0)

    @model_validator(mode="before")
    @classmethod
    def _masks_only_for_the_mean(cls, values: Any) -> Any:
        """Default to no masks for a robust combiner, and in a secure sum, where they hurt."""
        is_mean = values.get("combine") not in ("trimmed-mean", "median", "secure-sum")
        return values if is_mean else {"flayer-mask": "none"} | values

    @model_validator(mode="after")
    def _counts_no_labels_under_dp(self) -> Self:
        if self.uses_dp and (self.flayer_prior or self.flayer_mixing == "test-accuracy"):
            raise ValueError(
                "dp-epsilon cannot go with flayer-prior or flayer-mixing = test-accuracy: they "
                "count labels without noise."
            )
        return self

    @model_validator(mode="after")
    def _has_one_adjustment(self) -> Self:
        if self.flayer_prior and self.logit_adjustment not in (None, self.flayer_prior):
            raise ValueError("Give only one of flayer-prior and logit-adjustment.")
        return self

    @property
    def prior_scale(self) -> float:
        return self.flayer_prior or super().prior_scale

    def unused(self) -> dict[str, str]:
        idle = ("flayer-gain", "flayer-blocks") if self.flayer_rates == "uniform" else ()
        return super().unused() | dict.fromkeys(idle, "flayer-rates is uniform")


def block_rates(norms: list[list[float]], lr: float, gain: float) -> list[float]:
    """Return each block's learning rate in step 3, given the gradient norms of its tensors."""
    last = len(norms) - 1
    if last == 0:
        return [lr]
    middle = []
    for i in range(1, last):
        boosts = [1 + i / last * math.log1p(1 / max(norm, _NORM_FLOOR)) for norm in norms[i]]
        middle.append(fmean(gain * lr * boost for boost in boosts) if boosts else 0.0)
    return [lr, *middle, lr / HEAD_SLOWDOWN]


def parameter_rates(
    blocks: list[list[str]], norms: Mapping[str, float], lr: float, settings: FlayerSettings
) -> dict[str, float]:
    """Return the rate of each parameter of the `blocks`, given those gradient norms that exist."""
    by_block = [[norms[name] for name in block if name in norms] for block in blocks]
    rates = block_rates(by_block, lr, settings.flayer_gain)
    return {name: rate for block, rate in zip(blocks, rates, strict=True) for name in block}


def mixed_head(own: Tensors, shared: Tensors, accuracy: float) -> Tensors:
    """Return step 1's head: A · (own head) + (1 - A) · (global head)."""
    return {name: accuracy * head + (1 - accuracy) * shared[name] for name, head in own.items()}


class FlayerRule(LogitAdjusted[FlayerSettings]):
    """FLAYER's client: steps 1 to 3. Its state is its head, its buffers and the mixing weight A."""

    allows_dp = True

    def personal_plans(self, plan: Plan) -> list[Plan]:
        return [plan.for_epochs(self.settings.flayer_head_epochs)]

    def training_plans(self, plan: Plan) -> list[Plan]:
        return [*self.personal_plans(plan), plan]

    def describe(self) -> str:
        if self.learner.objective.score is None and self.settings.flayer_mixing != "none":
            raise RefusalError(
                "FLAYER mixes heads by a score: give the Task a score, or an objective"
            )
        if self.settings.flayer_mixing == "test-accuracy" and not self.learner.test_samples:
            raise RefusalError("flayer-mixing is test-accuracy, but no samples are held out")
        prior = super().describe()
        blocks = ", ".join(self.block_names())
        return f"FLAYER's blocks: {blocks}. Its head: {', '.join(self._head)}.{prior}"

    def block_names(self) -> tuple[str, ...]:
        return tuple(block or "(the model itself)" for block in self._blocks)

    def personal_model(self) -> Tensors:
        return self._personal

    def train(self) -> Update:
        mixing = self.settings.flayer_mixing
        self.learner.load(self._personal)
        tested = self.learner.score(self.rng("score")) if mixing == "test-accuracy" else None
        fit, rates = self._train_all_layers()
        measured = _MIXING_UNDER_DP if self.settings.uses_dp else (tested or fit).accuracy
        accuracy = 0.0 if mixing == "none" else measured or 0.0
        y = self.learner.weights()
        state = {name: y[name] for name in (*self._head, *self.learner.layout.buffers)}
        state[MIXING_WEIGHT] = np.array(min(max(accuracy, 0.0), 1.0))
        details: Details = {"mixing_weight": self._mixing_weight, "block_rates": rates}
        shared, start = map(self.without_prior, (y, self._personal))
        return Update(fit, shared, state=state, details=details, start=start)

    @cached_property
    def only_averaged(self) -> tuple[str, ...]:
        """The head, whose distance from the global one does not grow with the steps."""
        return tuple(self._head)

    @cached_property
    def _personal(self) -> Tensors:
        """Steps 1 and 2: take the global base, mix the heads, and fit the result."""
        weights, own = self.with_prior(self.model), self._mixing_weight
        if self.state:
            weights |= {name: self.state[name] for name in self.learner.layout.buffers}
            weights |= mixed_head({n: self.state[n] for n in self._head}, weights, own)
        self.learner.load(weights)
        if self.settings.flayer_head_epochs:
            plan = self.plan.for_epochs(self.settings.flayer_head_epochs)
            slower = replace(plan, lr=plan.lr / HEAD_SLOWDOWN)
            self.learner.fit_head(self._head, slower, self.rng("head"))
        return self.learner.weights()

    def _train_all_layers(self) -> tuple[Fit, list[float]]:
        """Step 3. Also returns the last epoch's rate for each block."""
        plan, blocks = self.plan, list(self._blocks.values())
        rates = [plan.lr] * len(blocks)

        def set_rates(norms: Mapping[str, float]) -> dict[str, float]:
            by_name = parameter_rates(blocks, norms, plan.lr, self.settings)
            rates[:] = [by_name[block[0]] for block in blocks]
            return by_name

        policy = set_rates if self.settings.flayer_rates == "per-block" else None
        return self.learner.fit(plan, self.rng("train"), policy), rates

    @property
    def _mixing_weight(self) -> float:
        return float(self.state.get(MIXING_WEIGHT, 0.0))

    @cached_property
    def _head(self) -> list[str]:
        return self.learner.layout.head(self.settings.flayer_head_layers)

    @cached_property
    def _blocks(self) -> dict[str, list[str]]:
        return self.learner.layout.blocks(self.settings.flayer_blocks)


@dataclass(frozen=True)
class LayerMasks(Encoding):
    """Step 4: tensor j of T keeps the share j / T, within [0.1, 0.9], that changed most."""

    mode: str
    provides: ClassVar[tuple[Feature, ...]] = (Feature.MASKS,)
    refuses = (Feature.CHANGES, Feature.MASKS)

    def encode(self, update: Update, rule: ClientRule[Any]) -> Update:
        positions, before = rule.learner.layout.positions, update.start or rule.model
        count = max(positions.values()) + 1
        tensors = dict(update.tensors)
        for name in tensors.keys() & positions.keys():
            y = dense(tensors[name])
            share = min(max(Fraction(positions[name], count), Fraction(1, 10)), Fraction(9, 10))
            size = self._group_size(y, name in rule.only_averaged, positions[name] >= count - 2)
            tensors[name] = keep_most_changed(y, before[name], share, size)
        sent = sum(map(entries_sent, tensors.values())) / sum(t.size for t in before.values())
        return replace(update, tensors=tensors, details=update.details | {"upload_share": sent})

    def _group_size(self, tensor: Tensor, in_head: bool, in_last_two: bool) -> int:
        """Return how many entries compete with each other. 1 means that the tensor goes whole."""
        if self.mode == "all":
            return 1 if in_head else tensor.size
        if self.mode == "none" or in_last_two or tensor.ndim not in (1, 4):
            return 1
        kernel = math.prod(tensor.shape[2:])
        return kernel if kernel > 1 else tensor.size


class DenseMasks(LayerMasks):
    """Sends every entry, and the global model's value for one that is masked (Equation 10).

    A secure sum needs this form, since the number of clients behind each entry is no part of it.
    """

    provides = ()

    def encode(self, update: Update, rule: ClientRule[Any]) -> Update:
        update = super().encode(update, rule)
        tensors = dict(update.tensors)
        for name, upload in tensors.items():
            if isinstance(upload, Masked):
                tensors[name] = whole = rule.model[name].copy()
                whole[upload.kept] = upload.values
        return replace(update, tensors=tensors)


class FLAYER(FederatedStrategy):
    """Gives each client a personal model, for clients whose data differ.

    The *blocks*, numbered 0 to D, are the model's top-level children that have parameters, or the
    modules in `flayer-blocks`. The *head* is the last `flayer-head-layers` modules that own
    parameters, in the order in which the model defines them. The rest is the *base*.

    **1. Initialise.** The client takes the global base, and mixes the heads. A is its accuracy, or
    its objective's score, in the last round that accepted it. It is 0 at first.

        head = A · (own head) + (1 - A) · (global head)

    **2. Fit the head** for `flayer-head-epochs` at η/5, with the base frozen and in eval mode.
    Its BatchNorm layers stay in training mode, as in the released code, unless the model itself
    freezes them: a small client's statistics lag so far behind that the head would diverge.

    **3. Train all layers.** The first batch of each epoch sets each block's rate. Block 0 gets η,
    and block D gets η/5. A model of one block trains at η. Block i between them gets the mean, over
    its tensors t, of

        gain · η · (1 + (i / D) · ln(1 + 1 / max(‖grad t‖₂, 1e-8)))      gain = flayer-gain

    **4. Mask.** Tensor j of T, counted from 0, has the upload share u = j / T, clipped to
    [0.1, 0.9]. A group of n entries leaves out the round(n (1 - u)) that changed least in step 3,
    but at least one and at most n - 1. Halves round to even, and among ties the lower index is left
    out. `flayer-mask` chooses the groups:

    - `kernels`: each k-by-k kernel, each 1-D tensor, and each 1x1 convolution as a whole. The last
      two tensors, and those of any other rank, go whole. This saves few bytes on the CNN.
    - `all`: each tensor but the head's. This does save bytes.
    - `none`: everything goes whole.

    **5. Aggregate.** An entry that nobody sent keeps its value. Any other becomes

        x = Σ n_i y_i / Σ n_i      over the clients that sent it

    In a secure sum the server cannot count who sent an entry. There an entry that is left out
    counts as unchanged, as in the paper's Equation 10. That costs accuracy, so `flayer-mask` then
    defaults to `none`.

    A client's **personal model** is steps 1 and 2, applied to the latest global model with the next
    round's randomness. It has the client's own BatchNorm statistics, which are also averaged into
    the global model.

    `logit-adjustment`, or `flayer-prior`, is novalayer's addition, and is off by default. Step 1
    then adds the client's log class shares to the global head's bias, and the client subtracts them
    again before step 4. `LogitAdjusted` has the equation.

    Source: Chen, Yang, Ren, Li and Wang, IJCAI 2025. The details are those of the authors' released
    code (lancasterJie/FLAYER, commit 2817ac9), because the paper's equations were not available.

    The rates of three blocks, where the middle one's gradient has the norm 1:

    >>> settings = FLAYER(lr=0.1, flayer_gain=2).settings
    >>> rates = block_rates([[1.0], [1.0], [1.0]], settings.lr, settings.flayer_gain)
    >>> [round(rate, 3) for rate in rates]
    [0.1, 0.269, 0.02]
    """

    name = "flayer"
    settings_type = FlayerSettings
    mod = "flayer_mod"

    @classmethod
    def parts(cls, settings: FlayerSettings) -> Algorithm:
        is_dense = settings.flayer_mask == "none" or settings.sums_securely
        masks = DenseMasks if is_dense else LayerMasks
        return Algorithm(client_rule=FlayerRule, encodings=[masks(settings.flayer_mask)])
