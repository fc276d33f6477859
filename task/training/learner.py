"""Trains a task's model on its samples."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property

import torch
from numpy.random import Generator as Rng
from torch import nn

from task.common import Tensor, Tensors
from task.objectives import Objective
from task.task import Task
from task.training.autograd import Autograd, Forward
from task.training.device_model import DeviceModel, seeded_torch
from task.training.evaluator import Evaluator
from task.training.fast.paths import choose_paths
from task.training.loop import train
from task.training.optimizers import LocalOptimizer, Sgd
from task.training.plan import Fit, Plan, RatePolicy, Score

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Learner(DeviceModel):
    """What a client rule trains with. With `mixed`, it computes in bfloat16 where that is safe."""

    optimizer_type: type[LocalOptimizer] = Sgd

    def __init__(
        self, task: Task, device: torch.device, rng: Rng, *, mixed: bool = False, fast: bool = True
    ) -> None:
        super().__init__(task.model, device, rng)
        self._take(task)
        self._is_mixed = mixed
        self._fast = choose_paths(enabled=fast, mixed=mixed)

    def for_task(self, task: Task) -> "Learner":
        """Return a learner for other samples, which shares this one's model."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        other._take(task)
        return other

    def _take(self, task: Task) -> None:
        self.task = task
        self.samples = len(task.train[1])
        self.test_samples = 0 if task.test is None else len(task.test[1])

    @property
    def objective(self) -> Objective:
        return Objective(self.task.loss, self.task.score)

    def fit(
        self,
        plan: Plan,
        rng: Rng,
        rates: RatePolicy | None = None,
        anchor: Mapping[str, Tensor] | None = None,
        *,
        correction: Mapping[str, Tensor] | None = None,
        objective: Objective | None = None,
    ) -> Fit:
        """Train every parameter that is not frozen.

        The plan's proximal term pulls towards `anchor`, or else towards the present weights.
        `correction` is added to every step's gradients. `objective` replaces the task's, as for
        an extra term in the loss.
        """
        model, augment = self.model.train(), self.task.augment
        objective = objective or self.objective
        inputs, targets = self._train
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        forward = (lambda batch: model(augment(batch))) if augment else model
        plain = Autograd(self._mixed(forward), objective.loss, trained)
        step = self._fast.differentiate(model, plain, augment, inputs, targets) or plain
        optimizer = self._optimizer(trained, plan, anchor)
        shift = {name: self.on_device(tensor) for name, tensor in (correction or {}).items()}
        with seeded_torch(rng, self.device), self._allowing_lone_samples(plan):
            return train(step, optimizer, [targets, inputs], objective.score, rng, rates, shift)

    def fit_head(self, head: Collection[str], plan: Plan, rng: Rng) -> None:
        """Train the parameters in `head` on a base that is frozen and in eval mode."""
        parameters = dict(self.model.named_parameters())
        trained = {n: p for n, p in parameters.items() if n in head and p.requires_grad}
        if not trained or not self.samples:
            return
        self.model.eval()
        inputs, targets = self._train
        with seeded_torch(rng, self.device), ExitStack() as stack:
            split = self._fast.split(self.model, trained, inputs)
            for name, parameter in parameters.items():
                if name not in trained and parameter.requires_grad:
                    parameter.requires_grad_(False)
                    stack.callback(parameter.requires_grad_, True)
            with self._autocast():
                features = split.features(inputs, self.forward_batch) if split else [inputs]
            for name in head:
                self.model.get_submodule(name.rpartition(".")[0]).training = True
            stack.enter_context(self._allowing_lone_samples(plan))
            forward = self._mixed(split.tail if split else self.model)
            step = Autograd(forward, self.objective.loss, trained)
            optimizer = self._optimizer(trained, plan, None)
            samples = [targets, *features]
            if not (split and split.fit and split.fit(optimizer, self.objective, samples, rng)):
                train(step, optimizer, samples, self.objective.score, rng)

    def score(self, rng: Rng) -> Score:
        """Score the model on every held-out sample. There must be one at least."""
        return self._evaluator.score(self.objective, rng)

    def score_both(self, one: Tensors, other: Tensors, rng: Rng) -> tuple[Score, Score]:
        """Score two sets of weights. What lies before their first difference runs only once."""
        return self._evaluator.score_both(self.objective, one, other, rng)

    @cached_property
    def _train(self) -> list[torch.Tensor]:
        return [self.on_device(values) for values in self.task.train]

    @cached_property
    def _evaluator(self) -> Evaluator:
        assert self.task.test is not None
        return Evaluator(self, self.task.test, self._fast)

    def _optimizer(
        self, trained: Mapping[str, nn.Parameter], plan: Plan, anchor: Mapping[str, Tensor] | None
    ) -> LocalOptimizer:
        parameters = {name: parameter.detach() for name, parameter in trained.items()}
        if plan.prox_mu and anchor:
            x = {name: self.on_device(anchor[name]) for name in parameters}
        else:
            x = {name: y.clone() for name, y in parameters.items() if plan.prox_mu}
        return self.optimizer_type(parameters, plan, x)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._is_mixed else nullcontext()

    def _mixed(self, forward: Forward) -> Forward:
        """Enter autocast anew for each step, because it caches the weights that it has cast."""

        def in_bfloat16(*inputs: torch.Tensor) -> torch.Tensor:
            with self._autocast():
                outputs = forward(*inputs)
            return outputs.float() if isinstance(outputs, torch.Tensor) else outputs

        return in_bfloat16 if self._is_mixed else forward

    @contextmanager
    def _allowing_lone_samples(self, plan: Plan) -> Iterator[None]:
        """Let BatchNorm use its running statistics on a batch with one value per channel."""

        def choose_mode(norm: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            norm.training = args[0].numel() > args[0].shape[1]

        with ExitStack() as hooks:
            if min(self.samples, plan.batch_size) == 1:
                for module in self.model.modules():
                    if isinstance(module, _BATCH_NORMS) and module.training:
                        hooks.enter_context(module.register_forward_pre_hook(choose_mode))
            yield
