"""A learner whose every fit is DP-SGD."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack

import numpy as np
import torch
from numpy.random import Generator as Rng
from torch.nn.modules.batchnorm import _BatchNorm

from task.common import RefusalError, Tensor
from task.common.storage import checksum
from task.objectives import Objective
from task.task import Task
from task.training.device_model import seeded_torch
from task.training.fast.clipped import LayerByLayer
from task.training.feature_bias import FeatureBias
from task.training.learner import Learner
from task.training.loop import norms_of
from task.training.plan import Fit, Plan, RatePolicy
from task.training.private.accountant import Charge, library
from task.training.private.clipping import OneByOne, Sums
from task.training.private.randomness import SecretRandomness
from task.training.streams import DatasetStream

Draw = Callable[[Plan, bytes], tuple[bytes, Charge]]
"""Maps a plan, and a digest of a fit's other inputs, to its secret key and its charge."""


def check_private(learner: Learner) -> None:
    """Refuse what ties a batch's samples together."""
    library()
    if learner.objective.name == "survival":
        raise RefusalError("DP-SGD needs a loss for each sample, and Cox's compares the samples")
    learner.start_training()
    for name, module in learner.model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            raise RefusalError(
                f"DP-SGD cannot train BatchNorm, such as {name}, which mixes a batch's samples. "
                "Use a model with GroupNorm or without a norm, or freeze those layers"
            )


class PrivateLearner(Learner):
    """Its fits tell nothing of the samples but the weights: their loss is NaN."""

    def __init__(
        self, task: Task, device: torch.device, rng: Rng, clip: float, draw: Draw, *, fast: bool
    ) -> None:
        super().__init__(task, device, rng, fast=fast)
        self._clip, self._draw, self._is_fast = clip, draw, fast
        check_private(self)

    def fit(
        self,
        plan: Plan,
        rng: Rng,
        rates: RatePolicy | None = None,
        anchor: Mapping[str, Tensor] | None = None,
        *,
        correction: Mapping[str, Tensor] | None = None,
        objective: Objective | None = None,
        features: FeatureBias | None = None,
    ) -> Fit:
        if objective or features:
            raise RefusalError("DP-SGD takes the task's own loss, and no other")
        self.start_training()
        names = [name for name, p in self.model.named_parameters() if p.requires_grad]
        return self._fit(names, plan, rng, rates, anchor or {}, correction or {})

    def fit_head(
        self, head: Collection[str], plan: Plan, rng: Rng, *, base_in_eval: bool = True
    ) -> None:
        names = [n for n, p in self.model.named_parameters() if n in head and p.requires_grad]
        self.model.eval()
        modules = (self.model.get_submodule(name.rpartition(".")[0]) for name in head)
        self.start_training(modules if base_in_eval else None)
        if names:
            self._fit(names, plan, rng, None, {}, {})

    def _fit(
        self,
        names: list[str],
        plan: Plan,
        rng: Rng,
        policy: RatePolicy | None,
        anchor: Mapping[str, Tensor],
        correction: Mapping[str, Tensor],
    ) -> Fit:
        if not plan.total_steps(self.samples):
            return Fit(steps=0, loss=math.nan, accuracy=None)
        before = self.weights()
        tensors = [checksum(group, {}) for group in (before, anchor, correction)]
        inputs = [names, plan, int(rng.integers(2**63)), tensors]
        key, charge = self._draw(plan, repr(inputs).encode())
        secret, per_epoch = SecretRandomness(key), len(plan.batch_bounds(self.samples))
        trained: Sums = {name: self.model.get_parameter(name) for name in names}
        optimizer, clipper = self._optimizer(trained, plan, anchor), self._clipper(trained)
        shift = {name: self.on_device(tensor) for name, tensor in correction.items()}
        rates: Mapping[str, float] = {}
        with ExitStack() as stack:
            # Dropout's masks go by a sample's place in the batch, so they must be secret too.
            stack.enter_context(seeded_torch(np.random.default_rng(secret.words(4)), self.device))
            self._freeze_all_but(trained, stack)
            for step in range(charge.steps):
                gradients = self._noised(clipper, trained, charge, secret)
                gradients |= {n: gradients[n] + shift[n] for n in shift.keys() & gradients.keys()}
                if policy and step % per_epoch == 0:
                    rates = policy(norms_of(gradients))
                optimizer.step(gradients, rates)
        for name, tensor in self.weights(self._untrained(trained)).items():
            if not np.array_equal(tensor, before[name], equal_nan=True):  # As through `.data`.
                raise _changing(name)
        return Fit(steps=charge.steps, loss=math.nan, accuracy=None)

    def _untrained(self, trained: Sums) -> list[str]:
        """A tied weight has several names."""
        own, state = set(map(id, trained.values())), self.model.state_dict(keep_vars=True)
        return [name for name, tensor in state.items() if id(tensor) not in own]

    def _clipper(self, trained: Sums) -> LayerByLayer | OneByOne:
        parts = self.model, trained, self.objective.loss, self.task.augment
        may_be_fast = self._is_fast and not isinstance(self._train, DatasetStream)
        return (LayerByLayer.fitting(*parts) if may_be_fast else None) or OneByOne(*parts)

    def _noised(
        self,
        clipper: LayerByLayer | OneByOne,
        trained: Sums,
        charge: Charge,
        secret: SecretRandomness,
    ) -> Sums:
        """Every entry gets noise, also one that no sample of the batch has touched."""
        state = self.model.state_dict(keep_vars=True)
        versions = {name: tensor._version for name, tensor in state.items()}
        sums = {name: torch.zeros_like(parameter) for name, parameter in trained.items()}
        clipper.add_clipped(
            sums, self._train, secret.poisson_sample(self.samples, charge.rate), self._clip
        )
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name not in state or tensor is not state[name] or tensor._version != versions[name]:
                raise _changing(name)
        sizes = [total.numel() for total in sums.values()]
        noise = secret.normal(sum(sizes)).to(self.device).mul_(charge.noise * self._clip)
        for total, own in zip(sums.values(), noise.split(sizes), strict=True):
            total.copy_(own.view(total.shape).add_(total)).div_(charge.rate * self.samples)
        return sums


def _changing(name: str) -> RefusalError:
    return RefusalError(f"the model changes its {name} as it runs, which DP cannot cover")
