"""The counts behind the metrics of classes and of multi-label."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from task.common import Tensor
from task.data.spec import MAX_CLASSES
from task.objectives.tallies.base import (
    BaseTally,
    Cells,
    Metrics,
    Share,
    listed,
    require,
    summed,
    weighted_mean,
)
from task.objectives.tallies.calibration import Calibration, calibration_curve
from task.objectives.tallies.log_odds import OneAgainstRest, blocks
from task.objectives.tallies.means import RateTally
from task.objectives.tallies.pooled_ranking import pooled_aucs, roc_curves
from task.objectives.tallies.ranking import MAX_RANKED, Ranking, exact_aucs, histograms

MAX_CONFUSED = 100
_MOST_CURVES = 10


class LabelTally(BaseTally):
    kind: Literal["classes", "multi-label"]
    size: int = Field(gt=0, le=MAX_CLASSES)
    positive: int | None = Field(ge=0)
    cells: Cells
    """The confusion matrix, up to `MAX_CONFUSED` classes. For more, and for multi-label, three
    rows instead: how often each class was rightly predicted, was true, and was predicted."""
    ranking: Ranking | Share | None
    """Of the positive class, or else of all. Beyond `MAX_RANKED` classes, only their mean AUC."""
    calibration: Calibration

    @classmethod
    def of_classes(cls, logits: Tensor, labels: Tensor, positive: int | None) -> "LabelTally":
        samples, size = logits.shape
        odds = OneAgainstRest(logits)
        is_right = odds.predicted == labels
        if size <= MAX_CONFUSED:
            cells = np.bincount(labels * size + odds.predicted)
        else:
            rows = [labels[is_right], labels + size, odds.predicted + 2 * size]
            cells = np.bincount(np.concatenate(rows))
        if positive is None:
            calibration = Calibration.of(odds.of_predicted, is_right)
        else:
            calibration = Calibration.of(odds.of(np.array([positive]))[0], labels == positive)
        ranked = _ranked(size, positive)
        # A class without a sample has no AUC, and only histograms would need its scores.
        wanted = ranked if len(ranked) <= MAX_RANKED else np.unique(labels)
        ranking = _rank(wanted, samples, len(ranked), lambda c: (odds.of(c), c[:, None] == labels))
        # The server checks every tally, so checking it here too would only cost time.
        return cls.model_construct(
            kind="classes",
            samples=samples,
            size=size,
            positive=positive,
            cells=Cells.of(cells),
            ranking=ranking,
            calibration=calibration,
        )

    @classmethod
    def of_labels(cls, logits: Tensor, truth: Tensor, positive: int | None) -> "LabelTally":
        samples, size = logits.shape
        given, ranked = logits > 0, _ranked(size, positive)
        cells = np.concatenate([marks.sum(axis=0) for marks in (given & truth, truth, given)])
        columns = slice(None) if positive is None else ranked

        def rows_of(labels: Tensor) -> tuple[Tensor, Tensor]:
            return logits.T[labels].astype(np.float64), truth.T[labels]

        return cls.model_construct(
            kind="multi-label",
            samples=samples,
            size=size,
            positive=positive,
            cells=Cells.of(cells),
            ranking=_rank(ranked, samples, len(ranked), rows_of),
            calibration=Calibration.of(logits[:, columns], truth[:, columns]),
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        require((self.positive or 0) < self.size, "its positive class is not among its classes")
        hits, actual, predicted = self._margins(self.cells.dense(self._cell_count))
        if not self._has_confusion:
            fits = (hits <= np.minimum(actual, predicted)).all()
            require(fits and (actual + predicted - hits).max() <= self.samples, "its counts clash")
        if self.kind == "classes":
            require(actual.sum() == predicted.sum() == self.samples, "its counts miss samples")
        ranked = _ranked(self.size, self.positive)
        require(isinstance(self.ranking, Ranking) == (len(ranked) <= MAX_RANKED), "wrong ranking")
        if isinstance(self.ranking, Ranking):
            self.ranking.check(self.samples, actual[ranked].tolist())
        judged = self.samples * (1 if self.kind == "classes" else len(ranked))
        require(sum(self.calibration.counts) == judged, "its calibration misses samples")
        return self

    @property
    def form(self) -> Hashable:
        return self.kind, self.size, self.positive

    def aggregates(self, fewest: int) -> RateTally:
        """Return rates and no counts. A rate that depends on a rare class is left undefined."""
        _, actual, _ = self._margins(self.cells.dense(self._cell_count))
        sizes = np.concatenate([actual, self.samples - actual])
        metrics = self.metrics([self])
        if ((sizes > 0) & (sizes < fewest)).any():
            metrics = dict.fromkeys(metrics) | {"accuracy": metrics["accuracy"]}
        return RateTally(
            samples=self.samples, means=metrics, of=(self.kind, self.size, self.positive)
        )

    @property
    def _has_confusion(self) -> bool:
        return self.kind == "classes" and self.size <= MAX_CONFUSED

    @property
    def _cell_count(self) -> int:
        return cell_count(self.kind, self.size)

    def _margins(self, cells: Tensor) -> tuple[Tensor, ...]:
        table = cells.reshape(-1, self.size)
        if self._has_confusion:
            return table.diagonal(), table.sum(axis=1), table.sum(axis=0)
        return tuple(table)

    @classmethod
    def metrics(cls, tallies: Sequence[Self]) -> Metrics:
        first, samples = tallies[0], sum(tally.samples for tally in tallies)
        cells = summed((tally.cells for tally in tallies), first._cell_count)
        hits, actual, predicted = first._margins(cells)
        others = samples - actual
        rejections = others - (predicted - hits)
        ranked = _ranked(first.size, first.positive)
        f1 = _mean_ratio(2 * hits[ranked], (actual + predicted)[ranked])
        metrics: Metrics
        if first.kind == "classes":
            accuracy, balanced = int(hits.sum()) / samples, _mean_ratio(hits, actual)
            metrics = {"accuracy": accuracy, "balanced_accuracy": balanced, "f1": f1}
        else:
            accuracy = float((hits + rejections).mean()) / samples
            recalls = hits / np.maximum(actual, 1) + rejections / np.maximum(others, 1)
            balanced = _mean_ratio(recalls, np.sign(actual) + np.sign(others))
            metrics = {"f1": f1, "accuracy": accuracy, "balanced_accuracy": balanced}
        metrics["auc"] = cls._auc(tallies)
        if first.positive is not None or first.kind == "multi-label":
            metrics["sensitivity"] = _mean_ratio(hits[ranked], actual[ranked])
            metrics["specificity"] = _mean_ratio(rejections[ranked], others[ranked])
        return metrics

    @classmethod
    def _auc(cls, tallies: Sequence[Self]) -> float | None:
        rankings = [tally.ranking for tally in tallies if isinstance(tally.ranking, Ranking)]
        if rankings:
            return weighted_mean((auc, 1) for auc in pooled_aucs(rankings))
        return weighted_mean(
            (t.ranking, t.samples) for t in tallies if isinstance(t.ranking, float)
        )

    @classmethod
    def plots(cls, tallies: Sequence[Self]) -> dict[str, Any]:
        first = tallies[0]
        plots: dict[str, Any] = {}
        rankings = [tally.ranking for tally in tallies if isinstance(tally.ranking, Ranking)]
        aucs = pooled_aucs(rankings) if rankings else []
        rows = [row for row, auc in enumerate(aucs) if auc is not None][:_MOST_CURVES]
        if rows:
            ranked = _ranked(first.size, first.positive).tolist()
            plots["roc"] = [
                {"class": ranked[row], "fpr": fpr, "tpr": tpr, "auc": aucs[row]}
                for row, (fpr, tpr) in zip(rows, roc_curves(rankings, rows), strict=True)
            ]
        if first._has_confusion:
            square = summed((t.cells for t in tallies), first._cell_count).reshape(first.size, -1)
            plots["confusion"] = {"size": first.size, "cells": listed(square)}
        of_all = "top" if first.kind == "classes" else "labels"
        curve = calibration_curve([tally.calibration for tally in tallies])
        plots["calibration"] = {"of": of_all if first.positive is None else "positive", **curve}
        return plots


def cell_count(kind: str, size: int) -> int:
    return size * (size if kind == "classes" and size <= MAX_CONFUSED else 3)


def _ranked(size: int, positive: int | None) -> Tensor:
    """Return the classes that F1 and AUC are about."""
    return np.arange(size) if positive is None else np.array([positive])


def _rank(
    classes: Tensor, samples: int, count: int, rows_of: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Ranking | float | None:
    """`rows_of` gives the scores and the truth of some of the `count` classes, a row for each."""
    parts = (rows_of(classes[part]) for part in blocks(len(classes), samples))
    if count <= MAX_RANKED:
        return Ranking.of([histograms(*part) for part in parts])
    return weighted_mean((auc, 1) for part in parts for auc in exact_aucs(*part))


def _mean_ratio(parts: Tensor, wholes: Tensor) -> float | None:
    """Return the macro average over the classes for which the ratio is defined."""
    [defined] = wholes.nonzero()
    return float((parts[defined] / wholes[defined]).sum()) / len(defined) if len(defined) else None
