"""The `Learner`, through which a client rule trains and scores a task's model."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import nn

from task.common import Tensor, Tensors
from task.common.shared_base import as_tensor, lazy_copy
from task.config.plan import Fit, Plan, RatePolicy
from task.metrics.states import Score
from task.objectives.losses import top1_correct
from task.objectives.objective import Objective
from task.task import Task, sample_count
from task.training.batches import (
    ArrayStream,
    DeviceSamples,
    Stream,
    batch_of,
    batches_in_order,
    samples_on_device,
)
from task.training.device_model import DeviceModel, InitialRng
from task.training.devices import seeded_torch
from task.training.evaluation import Evaluator
from task.training.fast import FastPath, SplitModel
from task.training.fast.paths import choose_paths
from task.training.layout import has_format_1_rules
from task.training.loop import Autograd, BatchGradients, Forward, GradientFunction, train
from task.training.optimizers import LocalOptimizer, Sgd
from task.training.passes import (
    Batch,
    Direction,
    Penalty,
    run_batch,
    with_augmentation,
    with_direction,
    with_penalty,
)

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# With 32x32 images, an untrained ResNet-18's gradient is 10 times larger on a batch of three than
# on a batch of ten, and 600 times larger on a batch of two.
_FEWEST_FOR_STATISTICS = 5


class FeatureHook(Protocol):
    """Transforms the features that the last layer takes, and may add a term to the loss."""

    layer: str
    """The name of the last layer."""
    parameters: dict[str, torch.Tensor]
    """The hook's own tensors, which train with the model."""

    def __call__(self, features: torch.Tensor, /) -> torch.Tensor: ...

    def penalty(self) -> torch.Tensor | float:
        """Return what the latest batch adds to the loss."""


class HeadTraining(NamedTuple):
    """What it takes to train a head on a frozen base.

    If the model could be `split`, `samples` hold the base's features in place of the inputs.
    """

    differentiate: Autograd
    samples: DeviceSamples
    split: SplitModel | None

    def on_rows(self, rows: Tensor) -> BatchGradients:
        """Return the outputs, the loss and the head's gradients for some of the samples."""
        return self.differentiate(*batch_of(self.samples, rows))


class Learner(DeviceModel):
    """A task's model and samples on a device, with the means to train and score it.

    >>> task = Task(lambda: nn.Linear(2, 2), (np.eye(2), np.array([0, 1])))
    >>> rng = np.random.default_rng(0)
    >>> learner = Learner(task, torch.device("cpu"), rng)
    >>> fit = learner.fit(Plan(lr=1.0, batch_size=2, epochs=20), rng)
    >>> fit.steps, fit.accuracy
    (20, 1.0)
    >>> list(learner.weights())
    ['weight', 'bias']

    Args:
        task: The model's factory, the samples and the objective.
        device: Where to compute.
        rng: Seeds the initial weights.
        mixed: Whether to train under bfloat16 autocast. Weights and scoring keep their dtype.
        fast: Whether to use the optimised paths of `task.training.fast`.
        share_base: As for `DeviceModel`.

    Attributes:
        samples: The number of training samples, n_i.
        test_samples: The number of held-out samples.
        optimizer_type: The optimiser that each fit uses.
    """

    optimizer_type: type[LocalOptimizer] = Sgd
    _is_fixed = False

    def __init__(
        self,
        task: Task,
        device: torch.device,
        rng: InitialRng,
        *,
        mixed: bool = False,
        fast: bool = True,
        share_base: bool = False,
    ) -> None:
        super().__init__(task.model, device, rng, share_base=share_base)
        self._set_task(task)
        self._is_mixed = mixed
        self._fast = choose_paths(enabled=fast, mixed=mixed)

    def for_task(self, task: Task) -> "Learner":
        """Return a learner for other samples, which shares this one's model."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        other._set_task(task)
        return other

    @property
    def objective(self) -> Objective:
        """The task's loss and score."""
        return self.task.full_objective()

    def fit(
        self,
        plan: Plan,
        rng: Generator,
        rates: RatePolicy | None = None,
        anchor: Mapping[str, Tensor] | None = None,
        *,
        correction: Mapping[str, Tensor] | None = None,
        objective: Objective | None = None,
        features: FeatureHook | None = None,
        penalty: Penalty | None = None,
        direction: Direction | None = None,
    ) -> Fit:
        """Train every parameter that is not frozen.

        If the model trains BatchNorm, a partial last batch is filled up with the epoch's first
        samples, because a tiny batch makes the gradient explode. A layer that still gets too few
        values per channel uses its running statistics.

        Args:
            plan: The hyper-parameters, and how long to train.
            rng: Seeds the order of the samples, dropout and augmentation.
            rates: Sets each parameter's learning rate at the start of each epoch.
            anchor: What the plan's proximal term pulls towards. By default, the present weights.
            correction: Is added to every step's gradients.
            objective: Replaces the task's, as for an extra term in the loss.
            features: Stands in front of the last layer, and trains too.
            penalty: Maps each step's `Batch` to a term that is added to its loss.
            direction: Chooses what each step goes along. It is given a function that returns the
                batch's gradients by name: `gradients()` at the weights y, and `gradients(shift)`
                at y + shift. All passes have the same augmentation and dropout. Only the first
                counts for the reported loss and for BatchNorm's statistics.
        """
        self.start_training()
        model, augment = self.model, self.task.augment
        objective = objective or self.objective
        trained = self._trainable() | (features.parameters if features else {})
        # These two hooks must see the augmented batch and every pass, which a fast path would hide.
        fast, early = (FastPath(), augment) if penalty or direction else (self._fast, None)
        forward = (lambda x, *rest: model(augment(x), *rest)) if augment and not early else model
        if features or penalty or direction:
            forward = self._fast.forward(model, forward) or forward
        plain = Autograd(self._in_mixed_precision(forward), objective.loss, trained)
        shift = {name: self.on_device(tensor) for name, tensor in (correction or {}).items()}
        with ExitStack() as stack:
            step = (
                self._hooked(plain, features, fast, stack)
                if features
                else self._fastest(plain, fast)
            )
            if penalty:
                assert isinstance(step, Autograd)  # No fast path has replaced it.
                step = with_penalty(step, self._last_layer, penalty)
            if direction:
                step = with_direction(step, model, trained, direction)
            step = with_augmentation(step, early)
            optimizer = self._optimizer(trained, plan, anchor)
            stack.enter_context(seeded_torch(rng, self.device))
            stack.enter_context(self._allowing_few_samples(plan.batch_size))
            is_usual = objective.score is top1_correct and not (rates or shift)
            if is_usual and (done := fast.fit(step, optimizer, self._train, rng)):
                return done
            score, fill = objective.score, bool(self._batch_norms())
            return train(step, optimizer, self._train, score, rng, rates, shift, fill_last=fill)

    def fit_head(
        self, head: Collection[str], plan: Plan, rng: Generator, *, base_in_eval: bool = True
    ) -> None:
        """Train only the parameters in `head`. By default the base runs as in `frozen_base`."""
        trained = self._trainable(head)
        if not trained or not self.samples:
            return
        is_base_fixed = base_in_eval or self._ignores_its_mode()
        with self.frozen_base(trained, rng, cache=is_base_fixed) as (step, samples, split):
            training = [*self._modules_of(head), *self._norms_for_head()]
            self.start_training(training if is_base_fixed else None)
            with self._allowing_few_samples(plan.batch_size):
                optimizer = self._optimizer(trained, plan, None)
                if not (split and split.fit and split.fit(optimizer, self.objective, samples, rng)):
                    fill = bool(self._batch_norms())
                    train(step, optimizer, samples, self.objective.score, rng, fill_last=fill)

    @contextmanager
    def frozen_base(
        self, head: Collection[str], rng: Generator, *, cache: bool = True
    ) -> Iterator[HeadTraining]:
        """Put the model in eval mode, with gradients only for the parameters in `head`.

        A BatchNorm layer that the model itself does not freeze stays in training mode. After few
        steps its statistics lag so far behind the weights that a head would diverge on them.
        With `cache`, a base without one computes its features once, if the model can be split.
        """
        trained = {name: p for name, p in self.model.named_parameters() if name in head}
        self.start_training(modules=())
        samples, split, norms = self._train, None, self._norms_for_head()
        cache = cache and set(norms) <= set(self._modules_of(trained))
        with seeded_torch(rng, self.device), ExitStack() as stack:
            if cache and not isinstance(samples, Stream):  # A stream's might not fit in memory.
                split = self._fast.split(self.model, trained, samples[1])
            stack.enter_context(self._freezing_all_but(trained))
            if split and not isinstance(samples, Stream):
                with self._autocast():
                    samples = [samples[0], *split.features(samples[1], self.forward_batch)]
            self.start_training(norms)
            plain = split.tail if split else self.model
            quicker = None if split else self._fast.forward(self.model, plain)
            stack.enter_context(self._allowing_few_samples(batch_size=1))
            forward = self._in_mixed_precision(quicker or plain)
            yield HeadTraining(Autograd(forward, self.objective.loss, trained), samples, split)

    def fixed_model(self, weights: Mapping[str, Tensor]) -> Callable[[Batch], Batch]:
        """Return a second model, such as a teacher, as a function that recomputes a `Batch`.

        It has these `weights`, or else the present ones, and runs in eval mode without gradients.
        """
        tensors = {}
        for name, own in (*self.model.named_parameters(), *self.model.named_buffers()):
            if name not in weights:
                tensors[name] = own.detach().clone()
            elif weights[name] is self.shared_base.array_of(name, own):
                tensors[name] = lazy_copy(own)
            else:
                tensors[name] = as_tensor(weights[name]).to(own)

        def forward(*inputs: Any) -> Any:
            return torch.func.functional_call(self.model, tensors, inputs)

        return lambda batch: self._in_eval_mode(forward, batch.targets, *batch.inputs)

    def training_batches(self, rng: Generator) -> Iterator[Batch]:
        """Run the model over each training sample once, in eval mode and without augmentation."""
        batches = batches_in_order(self._train, self.forward_batch)
        while self.samples:
            with seeded_torch(rng, self.device):
                if not (found := next(batches, None)):
                    return
                batch = self._in_eval_mode(self.model, *found[1])
            yield batch

    def score(self, rng: Generator) -> Score:
        """Score the model on the held-out samples, of which there must be at least one."""
        return self._evaluator.score(self.objective, rng)

    def score_both(self, one: Tensors, other: Tensors, rng: Generator) -> tuple[Score, Score]:
        """Score two sets of weights. The layers before their first difference run only once."""
        return self._evaluator.score_both(self.objective, one, other, rng)

    def _set_task(self, task: Task) -> None:
        self.task = task
        self.samples, self.test_samples = sample_count(task.train), sample_count(task.test)

    @cached_property
    def _train(self) -> DeviceSamples:
        return samples_on_device(self, self.task.train, self.task)

    @cached_property
    def _evaluator(self) -> Evaluator:
        assert self.task.test is not None
        samples = samples_on_device(self, self.task.test, self.task)
        return Evaluator(self, samples, self.task.metrics, self._fast)

    @cached_property
    def _example(self) -> list[torch.Tensor] | None:
        """All the targets and some inputs, by which to choose a fast path. A `Dataset` has none."""
        samples = self._train
        if isinstance(samples, ArrayStream) and len(samples):
            return [samples.targets, samples.batch(np.arange(1))[1]]
        return None if isinstance(samples, Stream) else samples

    @cached_property
    def _last_layer(self) -> nn.Module:
        return self.model.get_submodule(self.layout.layers[-1])

    @torch.no_grad()
    def _in_eval_mode(self, forward: Forward, targets: Any, *inputs: Any) -> Batch:
        """Run a batch, and leave each module in the mode that it had."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        self._is_fixed = True  # For the hook of `_allowing_few_samples`.
        try:
            return run_batch(forward, self._last_layer, targets, *inputs)
        finally:
            self._is_fixed = False
            for module, is_training in modes.items():
                module.training = is_training

    def _trainable(self, among: Collection[str] | None = None) -> dict[str, torch.Tensor]:
        named = self.model.named_parameters()
        return {n: p for n, p in named if p.requires_grad and (among is None or n in among)}

    def _norms_for_head(self) -> list[nn.Module]:
        return [] if has_format_1_rules(self.model) else self.norms_that_train()

    def _modules_of(self, parameters: Collection[str]) -> list[nn.Module]:
        return [self.model.get_submodule(name.rpartition(".")[0]) for name in parameters]

    def _optimizer(
        self, trained: Mapping[str, torch.Tensor], plan: Plan, anchor: Mapping[str, Tensor] | None
    ) -> LocalOptimizer:
        parameters = {name: parameter.detach() for name, parameter in trained.items()}
        if plan.prox_mu and anchor:
            x = {name: self.on_device(anchor[name]) for name in parameters}
        else:
            x = {name: y.clone() for name, y in parameters.items() if plan.prox_mu}
        return self.optimizer_type(parameters, plan, x)

    def _fastest(self, plain: Autograd, paths: FastPath) -> GradientFunction:
        """Return a fast path's replacement for `plain`, or else `plain`."""
        if not self._example:
            return plain
        targets, inputs = self._example
        fast = paths.differentiate(self.model, plain, self.task.augment, inputs, targets)
        return fast or plain

    def _hooked(
        self, plain: Autograd, hook: FeatureHook, paths: FastPath, stack: ExitStack
    ) -> GradientFunction:
        """Return `plain` with `hook` in front of the last layer, until `stack` closes."""

        def loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return plain.loss(outputs, targets) + hook.penalty()

        last = self.model.get_submodule(hook.layer)
        if self._example:
            own = dict(last.named_parameters(hook.layer)) | hook.parameters
            tail = Autograd(lambda features: last(hook(features)), loss, own)
            if fast := paths.with_tail(self.model, tail, self.task.augment, self._example[1]):
                return fast
        stack.enter_context(last.register_forward_pre_hook(lambda _, given: hook(*given)))
        return Autograd(plain.forward, loss, plain.parameters)

    @torch.no_grad()
    def _ignores_its_mode(self) -> bool:
        """Tell whether the model computes the same in both modes, as one without dropout does."""
        if not self._example or next(self.model.buffers(), None) is not None:
            return False
        probe = self._example[1][: self.forward_batch]
        with seeded_torch(np.random.default_rng(0), self.device):
            self.start_training()
            one, other = self.model(probe.clone()), self.model.eval()(probe.clone())
        return isinstance(one, torch.Tensor) and torch.equal(one, other)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._is_mixed else nullcontext()

    def _in_mixed_precision(self, forward: Forward) -> Forward:
        # Each step enters autocast anew, because autocast caches the weights that it has cast.
        def in_bfloat16(*inputs: torch.Tensor) -> torch.Tensor:
            with self._autocast():
                outputs = forward(*inputs)
            return outputs.float() if isinstance(outputs, torch.Tensor) else outputs

        return in_bfloat16 if self._is_mixed else forward

    @contextmanager
    def _freezing_all_but(self, trained: Collection[str]) -> Iterator[None]:
        with ExitStack() as unfreezing:
            for name, parameter in self._trainable().items():
                if name not in trained:
                    parameter.requires_grad_(False)
                    unfreezing.callback(parameter.requires_grad_, True)
            yield

    @contextmanager
    def _allowing_few_samples(self, batch_size: int) -> Iterator[None]:
        """Let BatchNorm use its running statistics on a batch with too few values per channel.

        A layer needs two values. It needs five if the client has too few samples to fill a batch.
        """
        is_tiny = self.samples < min(batch_size, _FEWEST_FOR_STATISTICS)
        fewest = _FEWEST_FOR_STATISTICS if is_tiny else 2

        def choose_mode(norm: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            values = args[0].numel() // args[0].shape[1]
            norm.training = values > 1 and not self._is_fixed
            if norm.training and values < fewest:
                with torch.no_grad():
                    norm.forward(args[0])  # The running statistics still follow these samples.
                norm.training = False

        with ExitStack() as hooks:
            if min(self.samples, batch_size) < fewest:
                for norm in self._batch_norms():
                    hooks.enter_context(norm.register_forward_pre_hook(choose_mode))
            yield

    def _batch_norms(self) -> list[nn.Module]:
        """Return the layers that now normalise by each batch's own statistics."""
        return [m for m in self.model.modules() if isinstance(m, _BATCH_NORMS) and m.training]
