"""Adds the held-out batches up to one score. The sums stay on the device until the end."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from task.common import RefusalError
from task.metrics.mean import Total
from task.metrics.states import ACCURACY, LOSS, MOST_OWN_METRICS, OWN
from task.objectives import Objective
from task.objectives.classes import cross_entropy
from task.task import OwnMetrics
from task.training.plan import Score
from task.training.row_buffer import RowBuffer

_LONGEST_NAME = 64
_ROUNDING = 1e-5


class HeldOutSums:
    def __init__(self, objective: Objective, metrics: OwnMetrics | None) -> None:
        self._objective, self._metrics = objective, metrics
        self._rows = 0
        self._losses = RowBuffer()
        self._values: dict[str, RowBuffer] = defaultdict(RowBuffer)
        self._outputs, self._targets = RowBuffer(), RowBuffer()
        self._keeps = objective.has_metrics

    def add(self, outputs: Any, targets: Any, samples: int) -> None:
        objective = self._objective
        are_tensors = all(isinstance(t, torch.Tensor) and t.dim() for t in (outputs, targets))
        # A task's `collate` may make several rows of one sample, such as crops of an image.
        rows = len(targets) if are_tensors and len(outputs) == len(targets) else samples
        self._rows += rows
        self._losses.add(objective.loss(outputs, targets) * rows)
        if objective.score is not None:
            self._values[ACCURACY].add(_by_row(objective.score(outputs, targets), rows))
        if self._metrics:
            self._add_own(self._metrics(outputs, targets), samples, rows)
        # Outputs that are as large as images have no metric, and would not fit in memory.
        self._keeps = self._keeps and are_tensors and max(outputs.dim(), targets.dim()) <= 2
        if self._keeps:
            self._outputs.add(outputs)
            self._targets.add(targets)

    def score(self) -> Score:
        objective, losses, predictions = self._objective, self._losses.rows, None
        if self._keeps:
            outputs, targets = self._outputs.rows, self._targets.rows
            if objective.loss is not cross_entropy:  # Risk sets and class weights span the batches.
                losses = objective.loss(outputs, targets) * self._rows
            if objective.name == "survival" and objective.score:
                self._values[ACCURACY] = RowBuffer()
                self._values[ACCURACY].add(objective.score(outputs, targets))
            arrays = outputs.cpu().numpy(), targets.cpu().numpy()
            metric = objective.metric_for(*arrays)
            predictions = (metric, *arrays) if metric else None
        loss = Total(float(losses.cpu().double().sum()), self._rows, self._rows)
        totals = {LOSS: loss} | {name: _total(own.rows) for name, own in self._values.items()}
        accuracy = None
        if hits := totals.get(ACCURACY):
            if hits.mean < -_ROUNDING or hits.mean > 1 + _ROUNDING:
                raise RefusalError("the task's score must give values from 0 to 1")
            totals[ACCURACY] = hits._replace(sum=min(max(hits.sum, 0.0), hits.defined))
            accuracy = totals[ACCURACY].mean if hits.defined else 0.0
        return Score(loss.mean, accuracy, totals, predictions)

    def _add_own(self, values: object, samples: int, rows: int) -> None:
        if not isinstance(values, Mapping):
            kind = type(values).__name__
            raise RefusalError(f"the task's metrics returned {kind}, and not a dict of values")
        if len(values) > MOST_OWN_METRICS or not all(map(_is_name, values)):
            raise RefusalError(
                f"a task may have {MOST_OWN_METRICS} metrics, each named by up to {_LONGEST_NAME} "
                "printable characters"
            )
        for name, given in values.items():
            if given is None:
                raise RefusalError(f"the metric {name} is None: give NaN where it is undefined")
            value = torch.as_tensor(given)
            if value.numel() not in (1, samples, rows):
                raise RefusalError(
                    f"the metric {name} has {value.numel()} values for {samples} samples, and must "
                    "have one for each, or their mean"
                )
            self._values[OWN + name].add(_by_row(value, samples))


def _by_row(given: object, rows: int) -> torch.Tensor:
    """Return a value for each row. A single one is the mean of all the batch's `rows`."""
    values = torch.as_tensor(given).double().flatten()
    return values.expand(rows) if len(values) == 1 else values


def _total(values: torch.Tensor) -> Total:
    """A value that is not finite is undefined, as Dice is for an empty mask."""
    array = values.cpu().numpy()
    defined = array[np.isfinite(array)]
    return Total(float(defined.sum(dtype=np.float64)), len(defined), len(array))


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME
