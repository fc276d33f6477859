"""Scores a trained model on a labelled cohort that took no part in its training."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from novalayer.trained.bootstrap import FEWEST_RESAMPLES, Interval, bootstrap, default_resamples
from novalayer.trained.cohort import encode, model_outputs, read_labelled
from novalayer.trained.flags import flag_rows
from novalayer.trained.model_file import TrainedModel
from novalayer.trained.task_outputs import scored_samples
from task.common import DataError, RefusalError, SettingsError, Tensor, derive_rng
from task.data.samples import ReadOptions
from task.objectives import Objective
from task.objectives.baseline import baseline_tally
from task.objectives.catalog import objective_for
from task.objectives.tallies import Metrics, Tally, site_metrics
from task.objectives.tallies.base import finite

# The C-index takes about as long as an AUC over this many classes.
_SURVIVAL_COST = 4


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on a cohort.

    Attributes:
        samples: How many were scored.
        groups: How many patients they belong to, if a column names them.
        flagged: How many rows are mostly missing or far out of range. They are scored too.
        metrics: The objective's metrics by name, `None` where undefined.
        intervals: Each metric's 95% interval, `None` if too many resamples leave it undefined.
        trivial: The metrics of the best constant prediction for this cohort.
    """

    samples: int
    groups: int | None
    flagged: int
    seed: int
    resamples: int
    metrics: Metrics
    intervals: dict[str, Interval | None]
    trivial: Metrics


@dataclass(frozen=True)
class Scored:
    """What a cohort's metrics are worked out from."""

    count: int
    objective: Objective
    pairs: tuple[Tensor, Tensor] | None
    """The outputs and the targets, if the objective has metrics for them."""
    values: dict[str, Tensor] = field(default_factory=dict)
    """A task's own metrics, with a value for each sample."""
    groups: Tensor | None = None
    flagged: int = 0

    def measure(self, rows: Tensor) -> Metrics:
        tally = self._tally(rows)
        metrics = site_metrics(tally) if tally else {}
        means = {name: float(values[rows].mean()) for name, values in self.values.items()}
        return metrics | {name: finite(mean) for name, mean in means.items()}

    def trivial(self) -> Metrics:
        tally = self._tally(np.arange(self.count))
        if tally and self.pairs:
            targets = self.pairs[1]
            tally = baseline_tally(self.objective, targets, targets, tally)
        return site_metrics(tally) if tally else {}

    def _tally(self, rows: Tensor) -> Tally | None:
        if self.pairs is None or self.objective.tally is None:
            return None
        outputs, targets = self.pairs
        return self.objective.tally(outputs[rows], targets[rows])


def evaluate_model(
    trained: TrainedModel,
    data: str,
    *,
    code: str | None,
    device: str,
    options: ReadOptions,
    resamples: int | None = None,
    seed: int = 0,
) -> Evaluation:
    if resamples is not None and resamples < FEWEST_RESAMPLES:
        raise SettingsError(f"resamples must be at least {FEWEST_RESAMPLES}; got {resamples}.")
    if trained.card.spec.kind != "task":
        scored = _score(trained, data, code, device, options)
    elif options.group_column:
        raise SettingsError("group-column needs a table, and your own task reads its data itself.")
    else:
        scored = Scored(*scored_samples(trained, Path(data), code, device))
    if not scored.measure(np.arange(scored.count)):
        raise DataError(
            f"The model cannot be scored on {data}: some of its outputs are not finite, or do not "
            "fit the labels."
        )
    numbers = scored.pairs[0].size if scored.pairs else scored.count
    cost = _SURVIVAL_COST if scored.objective.name == "survival" else 1
    resamples = resamples or default_resamples(numbers * cost)
    groups = np.arange(scored.count)
    if scored.groups is not None:
        groups = np.unique(scored.groups, return_inverse=True)[1]
    metrics, intervals = bootstrap(scored.measure, groups, resamples, derive_rng(seed, "bootstrap"))
    return Evaluation(
        samples=scored.count,
        groups=None if scored.groups is None else int(groups.max()) + 1,
        flagged=scored.flagged,
        seed=seed,
        resamples=resamples,
        metrics=metrics,
        intervals=intervals,
        trivial=scored.trivial(),
    )


def _score(
    trained: TrainedModel, data: str, code: str | None, device: str, options: ReadOptions
) -> Scored:
    spec, learner = trained.spec(code), trained.learner(code, device)
    samples = read_labelled(data, options, trained.card)
    try:
        stored, targets = encode(samples, spec), samples.targets(spec)
    except RefusalError as error:
        raise DataError(f"Cannot score the model on {data}: {error}.") from None
    flagged = flag_rows(samples, spec).flagged
    pairs = model_outputs(learner, spec, stored), targets
    return Scored(len(targets), objective_for(spec), pairs, groups=samples.groups, flagged=flagged)
