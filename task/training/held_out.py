"""Adds the held-out batches up to one score. The sums stay on the device until the end."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from task.common import RefusalError
from task.objectives import Objective
from task.objectives.classes import cross_entropy
from task.objectives.tallies import MeanTally
from task.task import OwnMetrics
from task.training.plan import Score
from task.training.row_buffer import RowBuffer


class HeldOutSums:
    def __init__(self, objective: Objective, metrics: OwnMetrics | None) -> None:
        self._objective, self._metrics = objective, metrics
        self._count = 0
        self._losses, self._hits = RowBuffer(), RowBuffer()
        self._own: dict[str, RowBuffer] = defaultdict(RowBuffer)
        self._outputs, self._targets = RowBuffer(), RowBuffer()
        self._keeps = objective.tally is not None

    def add(self, outputs: Any, targets: Any, size: int) -> None:
        objective = self._objective
        self._count += size
        self._losses.add(objective.loss(outputs, targets) * size)
        if objective.score is not None:
            self._hits.add(torch.as_tensor(objective.score(outputs, targets).sum()))
        if self._metrics:
            self._add_own(self._metrics(outputs, targets), size)
        # Outputs that are as large as images have no tally, and would not fit in memory.
        self._keeps &= all(isinstance(t, torch.Tensor) and t.dim() <= 2 for t in (outputs, targets))
        if self._keeps:
            self._outputs.add(outputs)
            self._targets.add(targets)

    def score(self) -> Score:
        objective, tally = self._objective, None
        losses, hits = self._losses.rows, self._hits.rows
        if self._keeps and objective.tally:
            outputs, targets = self._outputs.rows, self._targets.rows
            if objective.loss is not cross_entropy:  # Risk sets and class weights span the batches.
                losses = objective.loss(outputs, targets) * self._count
            if objective.name == "survival" and objective.score:
                hits = objective.score(outputs, targets).sum()
            tally = objective.tally(outputs.cpu().numpy(), targets.cpu().numpy())
        means = {name: self._mean(sums.rows) for name, sums in self._own.items()}
        finite = {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
        own = MeanTally(samples=self._count, means=finite) if means else None
        accuracy = self._mean(hits) if self._hits else None
        return Score(self._mean(losses), accuracy, tally, own)

    def _add_own(self, values: object, size: int) -> None:
        if not isinstance(values, Mapping):
            kind = type(values).__name__
            raise RefusalError(f"the task's metrics returned {kind}, and not a dict of values")
        for name, given in values.items():
            value = torch.as_tensor(given).double()
            if value.numel() not in (1, size):
                raise RefusalError(
                    f"the metric {name} has {value.numel()} values for {size} samples, and must "
                    "have one for each, or their mean"
                )
            self._own[name].add(value.mean() * size)

    def _mean(self, sums: torch.Tensor) -> float:
        return float(sums.cpu().double().sum()) / self._count
