"""Scores a model on held-out samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from task.common import Tensors
from task.objectives import Objective
from task.objectives.classes import cross_entropy, top1_correct
from task.task import OwnMetrics
from task.training.autograd import Forward
from task.training.device_model import DeviceModel, seeded_torch
from task.training.fast.interface import FastPath
from task.training.held_out import HeldOutSums
from task.training.plan import Score
from task.training.streams import ArrayStream, Held, Stream


class Evaluator:
    def __init__(
        self, held: DeviceModel, samples: Held, metrics: OwnMetrics | None, fast: FastPath
    ) -> None:
        self._held, self._samples, self._metrics, self._fast = held, samples, metrics, fast
        self._latest: tuple[Tensors, Score] | None = None

    def score(self, objective: Objective, rng: Generator) -> Score:
        self._held.model.eval()
        with seeded_torch(rng, self._held.device):
            # FLAYER may ask again for the score of the personal model that it has just reported.
            if self._latest and self._is_default(objective) and self._is_loaded(self._latest[0]):
                return self._latest[1]
            return self._score(objective, self._whole_forward(), self._samples)

    def score_both(
        self, objective: Objective, one: Tensors, other: Tensors, rng: Generator
    ) -> tuple[Score, Score]:
        held, samples = self._held, self._samples
        held.load(one)
        held.model.eval()
        changes = {name: t for name, t in other.items() if not np.array_equal(t, one[name])}
        with seeded_torch(rng, held.device):
            split = None
            if changes.keys() <= held.layout.positions.keys() and not isinstance(samples, Stream):
                split = self._fast.split(held.model, changes, samples[1])
                if split:
                    samples = [samples[0], *split.features(samples[1], held.forward_batch)]
            forward = split.tail if split else self._whole_forward()
            first = self._score(objective, forward, samples)
            held.load(changes)
            second = self._score(objective, forward, samples) if changes else first
            is_repeatable = split and split.is_pure and self._is_default(objective)
            self._latest = (held.weights(), second) if is_repeatable else None
            return first, second

    def _is_default(self, objective: Objective) -> bool:
        is_usual = objective.loss is cross_entropy and objective.score is top1_correct
        return is_usual and self._metrics is None

    def _is_loaded(self, weights: Tensors) -> bool:
        return all(np.array_equal(t, weights[name]) for name, t in self._held.weights().items())

    def _whole_forward(self) -> Forward:
        samples, model = self._samples, self._held.model
        if isinstance(samples, ArrayStream):
            samples = samples.batch(np.arange(1))
        split = None if isinstance(samples, Stream) else self._fast.split(model, (), samples[1])
        return (lambda batch: split.tail(*split.base(batch))) if split else model

    @torch.no_grad()
    def _score(self, objective: Objective, forward: Forward, samples: Held) -> Score:
        sums = HeldOutSums(objective, self._metrics)
        for size, (targets, *inputs) in self._batches(samples):
            sums.add(forward(*inputs), targets, size)
        return sums.score()

    def _batches(self, samples: Held) -> Iterator[tuple[int, list[Any]]]:
        size = self._held.forward_batch
        if isinstance(samples, Stream):
            yield from samples.in_order(size)
            return
        for targets, *inputs in zip(*(tensor.split(size) for tensor in samples), strict=True):
            yield len(targets), [targets, *(tensor.clone() for tensor in inputs)]
