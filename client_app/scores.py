"""A client's scores on its held-out samples, whole or without their histograms."""

from dataclasses import replace
from typing import Any

import numpy as np

from strategies.parts.client_rules import ClientRule
from strategies.protocol.scores import Scores
from task.common import Tensor, Tensors
from task.objectives import Objective
from task.objectives.baseline import baseline_tally
from task.objectives.classes import top1_correct
from task.objectives.tallies import Tally, site_metrics
from task.objectives.tallies.labels import LabelTally
from task.task import Task, is_dataset
from task.training.plan import Score


def scores_of(rule: ClientRule[Any], personal: Tensors | None, for_baseline: Task | None) -> Scores:
    learner = rule.learner
    shared: Score | None = None
    own: Score | None = None
    if rule.private:
        learner.load(personal or rule.model)
        own = learner.score(rule.rng("score"))
    elif personal is None:
        learner.load(rule.model)
        shared = learner.score(rule.rng("score"))
    else:
        shared, own = learner.score_both(rule.model, personal, rule.rng("score"))
    if learner.objective.name in ("regression", "survival") or _has_own_metrics(learner.task):
        # The score then only steers FLAYER, and is no accuracy.
        shared, own = (score and replace(score, accuracy=None) for score in (shared, own))
    baseline = _baseline(for_baseline, learner.objective, own or shared) if for_baseline else None
    return Scores(
        samples=learner.test_samples, of_global=shared, of_personal=own, of_baseline=baseline
    )


def without_histograms(scores: Scores, fewest: int) -> Scores:
    """Also leave out what rests on under `fewest` samples."""

    def aggregates(score: Score | None) -> Score | None:
        if score is None or score.tally is None:
            return score
        return replace(score, tally=score.tally.aggregates(fewest))

    baseline = scores.of_baseline
    if isinstance(baseline, LabelTally):
        # A constant's accuracy is the share of one class, and so tells how rare the rest are.
        hits = round((site_metrics(baseline)["accuracy"] or 0) * baseline.samples, 6)
        if any(0 < count < fewest for count in (hits, baseline.samples - hits)):
            baseline = None
    return Scores(
        samples=scores.samples,
        of_global=aggregates(scores.of_global),
        of_personal=aggregates(scores.of_personal),
        of_baseline=baseline and baseline.aggregates(fewest),
    )


def _baseline(task: Task, objective: Objective, score: Score | None) -> Tally | None:
    if not (score and score.tally and task.test) or any(map(is_dataset, (task.train, task.test))):
        return None
    train, test = (_as_array(part[1]) for part in (task.train, task.test))
    return baseline_tally(objective, train, test, score.tally)


def _as_array(targets: Any) -> Tensor:
    """A user's own task may hold tensors, on any device."""
    return targets if isinstance(targets, np.ndarray) else np.array(targets.tolist())


def _has_own_metrics(task: Task) -> bool:
    return task.metrics is not None and task.score is not top1_correct
