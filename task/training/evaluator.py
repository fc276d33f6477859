"""Scores a model on held-out samples."""

import numpy as np
import torch
from numpy.random import Generator

from task.common import Tensors
from task.objectives import Objective
from task.objectives.classes import cross_entropy, top1_correct
from task.task import Samples
from task.training.autograd import Forward
from task.training.device_model import DeviceModel, seeded_torch
from task.training.fast.interface import FastPath
from task.training.plan import Score

_DEFAULT = Objective(cross_entropy, top1_correct)


class Evaluator:
    def __init__(self, held: DeviceModel, samples: Samples, fast: FastPath) -> None:
        self._held, self._fast = held, fast
        self._inputs, self._targets = map(held.on_device, samples)
        self._latest: tuple[Tensors, Score] | None = None

    def score(self, objective: Objective, rng: Generator) -> Score:
        self._held.model.eval()
        with seeded_torch(rng, self._held.device):
            # FLAYER may ask again for the score of the personal model that it has just reported.
            if self._latest and objective == _DEFAULT and self._is_loaded(self._latest[0]):
                return self._latest[1]
            return self._score(objective, self._whole_forward(), [self._inputs])

    def score_both(
        self, objective: Objective, one: Tensors, other: Tensors, rng: Generator
    ) -> tuple[Score, Score]:
        held = self._held
        held.load(one)
        held.model.eval()
        changes = {name: t for name, t in other.items() if not np.array_equal(t, one[name])}
        with seeded_torch(rng, held.device):
            split = None
            if changes.keys() <= held.layout.positions.keys():
                split = self._fast.split(held.model, changes, self._inputs)
            inputs = split.features(self._inputs, held.forward_batch) if split else [self._inputs]
            forward = split.tail if split else self._whole_forward()
            first = self._score(objective, forward, inputs)
            held.load(changes)
            second = self._score(objective, forward, inputs) if changes else first
            is_repeatable = split and split.is_pure and objective == _DEFAULT
            self._latest = (held.weights(), second) if is_repeatable else None
            return first, second

    def _is_loaded(self, weights: Tensors) -> bool:
        return all(np.array_equal(t, weights[name]) for name, t in self._held.weights().items())

    def _whole_forward(self) -> Forward:
        split = self._fast.split(self._held.model, (), self._inputs)
        return (lambda batch: split.tail(*split.base(batch))) if split else self._held.model

    @torch.no_grad()
    def _score(self, objective: Objective, forward: Forward, inputs: list[torch.Tensor]) -> Score:
        batches = (tensor.split(self._held.forward_batch) for tensor in (self._targets, *inputs))
        losses, hits = [], []
        for targets, *batch in zip(*batches, strict=True):
            outputs = forward(*(tensor.clone() for tensor in batch))
            losses.append(objective.loss(outputs, targets) * len(targets))
            if objective.score is not None:
                hits.append(torch.as_tensor(objective.score(outputs, targets).sum()))
        return Score(self._per_sample(losses), self._per_sample(hits) if hits else None)

    def _per_sample(self, sums: list[torch.Tensor]) -> float:
        return float(torch.stack(sums).cpu().double().sum()) / len(self._targets)
