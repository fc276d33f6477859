"""FLAYER (Chen et al., IJCAI 2025), with the details of its authors' released code.

The step numbers are those of docs/algorithms.md.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np

from strategies.algorithm import ClientRule, Details, Update
from strategies.algorithms.fedavg import MeanAggregator
from strategies.protocol.sparse import Masked, entries_sent, keep_most_changed
from strategies.settings.schema import setting, split_list
from strategies.settings.training import TrainingSettings
from strategies.strategy import FederatedStrategy
from task.common.errors import RefusalError
from task.common.storage import Tensor, Tensors
from task.training.plan import Fit

_HEAD_SLOWDOWN = 5
_NORM_FLOOR = 1e-8
# No state_dict name starts with a dot.
_MIXING_WEIGHT = ".mixing_weight"


class FlayerSettings(TrainingSettings):
    flayer_head_layers: int = setting(
        1, "How many of the last layers form the head.", auto="2 for resnet18, else 1.", ge=1
    )
    flayer_blocks: str = setting(
        "",
        "The modules that each get a rate. Without any, the model's top-level children.",
        form="module names such as features.0,features.3,classifier",
    )
    flayer_mixing: Literal["train-accuracy", "test-accuracy", "none"] = setting(
        "train-accuracy",
        "The weight of a client's own head. test-accuracy lets test labels steer training.",
    )
    flayer_head_epochs: int = setting(1, "Epochs that fit the head before training.", ge=0)
    flayer_rates: Literal["per-block", "uniform"] = setting(
        "per-block", "Whether each block gets its own rate."
    )
    flayer_gain: float = setting(
        1.0,
        "Scales the middle blocks' rates.",
        auto="20 for cnn (2 on digits and on your own images), else 1.",
        gt=0,
    )
    flayer_mask: Literal["kernels", "all", "none"] = setting(
        "kernels", "What is masked: kernels and vectors, every tensor but the head's, or nothing."
    )

    def unused(self) -> dict[str, str]:
        idle = ("flayer-gain", "flayer-blocks") if self.flayer_rates == "uniform" else ()
        return super().unused() | dict.fromkeys(idle, "flayer-rates is uniform")


def block_rates(norms: list[list[float]], lr: float, gain: float) -> list[float]:
    """Return each block's rate, given the gradient norms of its tensors."""
    last = len(norms) - 1
    if last == 0:
        return [lr]
    middle = [
        fmean(
            gain * lr * (1 + i / last * math.log1p(1 / max(norm, _NORM_FLOOR))) for norm in norms[i]
        )
        if norms[i]
        else 0.0
        for i in range(1, last)
    ]
    return [lr, *middle, lr / _HEAD_SLOWDOWN]


def upload_share(position: int, tensors: int) -> Fraction:
    return min(max(Fraction(position, tensors), Fraction(1, 10)), Fraction(9, 10))


def kernel_group_size(tensor: Tensor) -> int:
    """Return how many entries compete with each other. 1 means that the tensor goes whole."""
    if tensor.ndim == 4:
        kernel: int = tensor.shape[2] * tensor.shape[3]
        return kernel if kernel > 1 else tensor.size
    return tensor.size if tensor.ndim == 1 else 1


class FlayerRule(ClientRule[FlayerSettings]):
    def describe(self) -> str:
        if self.learner.task.score is None and self.settings.flayer_mixing != "none":
            raise RefusalError("FLAYER mixes heads by accuracy: give the Task a score")
        if self.settings.flayer_mixing == "test-accuracy" and not self.learner.test_samples:
            raise RefusalError("flayer-mixing is test-accuracy, but no samples are held out")
        blocks = ", ".join(block or "(the model itself)" for block in self._blocks)
        return f"FLAYER's blocks: {blocks}. Its head: {', '.join(self._head)}."

    def personal_model(self) -> Tensors:
        return self._personal

    def train(self) -> Update:
        start, learner = self._personal, self.learner
        learner.load(start)
        by_test = self.settings.flayer_mixing == "test-accuracy"
        test_score = learner.score(self.rng("score")) if by_test else None
        fit, rates = self._train_all_layers()
        trained = learner.weights()
        upload = {name: self._mask(name, trained[name], start[name]) for name in trained}

        accuracy = test_score.accuracy if test_score else fit.accuracy
        next_weight = 0.0 if self.settings.flayer_mixing == "none" else accuracy or 0.0
        state = {name: trained[name] for name in (*self._head, *learner.layout.buffers)}
        state[_MIXING_WEIGHT] = np.array(min(max(next_weight, 0.0), 1.0))
        sent = sum(map(entries_sent, upload.values())) / sum(t.size for t in trained.values())
        details: Details = {
            "mixing_weight": self._mixing_weight,
            "block_rates": rates,
            "upload_share": sent,
        }
        return Update(fit, upload, state=state, details=details)

    @cached_property
    def _personal(self) -> Tensors:
        """Steps 1 and 2: take the global base, mix the heads, and fit the result."""
        weights, own = dict(self.model), self._mixing_weight
        if self.state:
            weights |= {name: self.state[name] for name in self.learner.layout.buffers}
            weights |= {n: own * self.state[n] + (1 - own) * self.model[n] for n in self._head}
        self.learner.load(weights)
        if epochs := self.settings.flayer_head_epochs:
            plan = replace(self.plan.for_epochs(epochs), lr=self.plan.lr / _HEAD_SLOWDOWN)
            self.learner.fit_head(self._head, plan, self.rng("head"))
        return self.learner.weights()

    def _train_all_layers(self) -> tuple[Fit, list[float]]:
        """Step 3. Also returns the last epoch's rate for each block."""
        plan, blocks = self.plan, list(self._blocks.values())
        rates = [plan.lr] * len(blocks)

        def set_rates(norms: Mapping[str, float]) -> dict[str, float]:
            by_block = [[norms[name] for name in block if name in norms] for block in blocks]
            rates[:] = block_rates(by_block, plan.lr, self.settings.flayer_gain)
            return {name: rate for block, rate in zip(blocks, rates, strict=True) for name in block}

        policy = set_rates if self.settings.flayer_rates == "per-block" else None
        return self.learner.fit(plan, self.rng("train"), policy), rates

    def _mask(self, name: str, tensor: Tensor, before: Tensor) -> Tensor | Masked:
        """Step 4."""
        positions, mode = self.learner.layout.positions, self.settings.flayer_mask
        if mode == "none" or name not in positions:
            return tensor
        count = max(positions.values()) + 1
        if mode == "all":
            group_size = 1 if name in self._head else tensor.size
        else:
            group_size = 1 if positions[name] >= count - 2 else kernel_group_size(tensor)
        return keep_most_changed(tensor, before, upload_share(positions[name], count), group_size)

    @property
    def _mixing_weight(self) -> float:
        return float(self.state.get(_MIXING_WEIGHT, 0.0))

    @cached_property
    def _head(self) -> list[str]:
        return self.learner.layout.head(self.settings.flayer_head_layers)

    @cached_property
    def _blocks(self) -> dict[str, list[str]]:
        return self.learner.layout.blocks(split_list(self.settings.flayer_blocks))


class MaskedMeanAggregator(MeanAggregator):
    """Step 5."""

    takes_masks = True


class FLAYER(FederatedStrategy):
    """For clients whose data differ. Each ends with a personal model."""

    name = "flayer"
    settings_type = FlayerSettings
    rule_type = FlayerRule
    aggregator_type = MaskedMeanAggregator
