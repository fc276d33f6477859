"""The local training loop. It knows no model, loss or optimiser by name.

The loop's sums stay on the device, so on a GPU it waits for a result only between epochs.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch.nn.utils.rnn import pad_sequence

from task.config.plan import Fit, RatePolicy
from task.objectives.losses import top1_correct
from task.objectives.objective import Measure
from task.training.batches import DeviceSamples, count_samples, training_batches
from task.training.optimizers import Gradient, LocalOptimizer, SparseGradient

Forward = Callable[..., torch.Tensor]
"""Maps a batch's inputs to the model's outputs."""
BatchGradients = tuple[torch.Tensor, torch.Tensor, dict[str, Gradient]]
"""A batch's outputs, its loss, and the gradient of each parameter that the loss depends on."""
GradientFunction = Callable[..., BatchGradients]
"""The forward and backward pass. It is called with a batch's targets, and then its inputs."""

_MOST_WAITING_BYTES = 1 << 18
# Outputs that wait keep malloc from reusing their step's large blocks, as `RowBuffer` explains.
_MOST_WAITING_STEPS = 16


def train(
    differentiate: GradientFunction,
    optimizer: LocalOptimizer,
    samples: DeviceSamples,
    score: Measure | None,
    rng: Generator,
    rate_policy: RatePolicy | None = None,
    correction: Mapping[str, torch.Tensor] | None = None,
    *,
    fill_last: bool = False,
) -> Fit:
    """Carry out the optimiser's plan on `samples`.

    Args:
        differentiate: Computes a batch's gradients.
        optimizer: Takes the steps, and has the plan.
        samples: What to train on.
        score: Gives the running accuracy, if there is to be one.
        rng: Shuffles the samples.
        rate_policy: Sets the parameters' learning rates at the start of each epoch.
        correction: Is added to every step's gradients.
        fill_last: Whether an epoch's partial last batch is filled up with its first samples.
    """
    plan, count = optimizer.plan, count_samples(samples)
    limit = plan.total_steps(count)
    if limit == 0:
        return Fit(steps=0, loss=0.0, accuracy=None)
    deadline = time.monotonic() + (math.inf if plan.seconds is None else plan.seconds)
    metrics = RunningMetrics(score, window=len(plan.batch_bounds(count)))
    rates: Mapping[str, float] = {}

    for starts_epoch, size, batch in training_batches(samples, plan, rng, fill_last=fill_last):
        outputs, loss, gradients = differentiate(*batch)
        if correction:
            for name in correction.keys() & gradients.keys():
                gradients[name] = gradients[name].to_dense() + correction[name]
        if starts_epoch and rate_policy:
            rates = rate_policy(gradient_norms(gradients))
        metrics.add(outputs, batch[0], loss, size)
        optimizer.step(gradients, rates)
        if metrics.steps == limit or time.monotonic() >= deadline:
            break
    return metrics.fit()


def gradient_norms(gradients: Mapping[str, Gradient]) -> dict[str, float]:
    """Return the Euclidean norm of each gradient."""
    norms = [gradient.to_dense().norm() for gradient in gradients.values()]
    return dict(zip(gradients, torch.stack(norms).tolist() if norms else [], strict=True))


class Autograd:
    """The `GradientFunction` of plain PyTorch, for a forward pass, a loss and some parameters."""

    def __init__(
        self, forward: Forward, loss: Measure, parameters: Mapping[str, torch.Tensor]
    ) -> None:
        self.forward, self.loss, self.parameters = forward, loss, dict(parameters)

    def __call__(self, targets: torch.Tensor, *inputs: torch.Tensor) -> BatchGradients:
        outputs = self.forward(*inputs)
        loss = self.loss(outputs, targets)
        return outputs, loss, self.gradients(loss, self.parameters) if loss.requires_grad else {}

    def gradients(self, loss: torch.Tensor, sources: Mapping[Any, Any]) -> dict[Any, Gradient]:
        """Differentiate `loss` with respect to each of the `sources` that it depends on."""
        found = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
        pairs = zip(sources, found, strict=True)
        return {key: _compact(gradient) for key, gradient in pairs if gradient is not None}


def _compact(gradient: torch.Tensor) -> Gradient:
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        return gradient.to_dense()
    # The public accessors would first sort the rows, and on a GPU wait for that.
    return SparseGradient(gradient._indices()[0], gradient._values(), gradient.shape)


class RunningMetrics:
    """The mean loss of all steps, and the accuracy of the last `window` steps."""

    def __init__(self, score: Measure | None, window: int) -> None:
        self.steps = self._seen = 0
        self._score, self._window = score, window
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, outputs: Any, targets: Any, loss: torch.Tensor, count: int) -> None:
        """Record a step on `count` samples."""
        if not self.steps:
            self._loss_sum = torch.zeros((), device=loss.device)
            self._hits = torch.zeros(self._window, device=loss.device)  # A ring, by step.
            self._scored = torch.zeros_like(self._hits)
        if not self.steps % self._window:  # What waits must not wrap around the ring.
            self._score_waiting()
        self.steps += 1
        self._seen += count
        self._loss_sum.add_(loss.detach(), alpha=count)
        if self._score is top1_correct and outputs.dim() <= 2:
            self._waiting.append((outputs.detach(), targets))
            waiting = len(self._waiting)
            is_full = waiting * outputs.nbytes > _MOST_WAITING_BYTES
            if is_full or waiting == _MOST_WAITING_STEPS:
                self._score_waiting()
        elif self._score is not None:
            with torch.no_grad():
                values = torch.as_tensor(self._score(outputs, targets)).float()
            # A batch may have more rows than samples, and a row's score may be undefined.
            place = (self.steps - 1) % self._window
            self._hits[place], self._scored[place] = values.nansum(), (~values.isnan()).sum()

    def fit(self) -> Fit:
        """Return the result of the steps so far."""
        accuracy = None
        if len(self._waiting) == self.steps:  # A short fit needs no ring.
            outputs, targets = map(torch.cat, zip(*self._waiting, strict=True))
            accuracy = int(top1_correct(outputs, targets).sum()) / len(outputs)
        elif self._score is not None:
            self._score_waiting()
            # Summed in order, so that the result does not depend on the device.
            hits = np.cumsum(np.roll(self._hits.cpu().numpy(), -self.steps))[-1]
            accuracy = float(hits) / max(int(self._scored.long().sum()), 1)
        return Fit(self.steps, float(self._loss_sum) / self._seen, accuracy)

    def _score_waiting(self) -> None:
        """Score several steps in one call. Only for top-1: other outputs may not concatenate."""
        if self._waiting:
            outputs, targets = map(torch.cat, zip(*self._waiting, strict=True))
            sizes = [len(batch) for _, batch in self._waiting]
            by_step = pad_sequence(list(top1_correct(outputs, targets).split(sizes)))
            start = (self.steps - len(sizes)) % self._window
            self._hits[start : start + len(sizes)] = by_step.sum(0)
            self._scored[start : start + len(sizes)] = torch.tensor(sizes)
            self._waiting = []
