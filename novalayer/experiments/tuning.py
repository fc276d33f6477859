"""The hyper-parameter search that comes before a comparison's runs.

Every arm gets the same number of trials. They are scored on validation samples, 20% of the training
samples unless `validation-fraction` is given, and their seeds start at 1000 and are never among
the comparison's. No test score is read, and a site that an arm leaves out has no part in its
trials. There are two kinds of search:

- Over the values that `tune` lists. The trials are as long as the runs.
- By default, over the learning rate of each arm that is given none: 0.3, 1, 3, 10 and 30 times
  its model's untuned rate, in short trials. `TuningResult` says how the choice is made.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Self

from novalayer.experiments.comparison_directory import ComparisonDirectory
from novalayer.experiments.design import MAX_RUNS, Design, is_exact
from novalayer.experiments.schedule import Arm, Trial, TuningResult, numbers_among
from novalayer.experiments.venues import Venue
from novalayer.report.run_scores import LOSS, RunMetric
from strategies.run_settings import RunSettings
from task.common.errors import IgnoredSettingError, NovalayerError, SettingsError

if TYPE_CHECKING:
    from novalayer.experiments.analysis.comparison_summary import ComparisonSummary

_VALIDATION_FRACTION = 0.2
_FIRST_SEED = 1000
# They reach well above the default, because FLAYER's blocks train at up to 20 times their `lr`.
_RATE_FACTORS = (0.3, 1, 3, 10, 30)
_FEWEST_ROUNDS = 10


@dataclass(frozen=True)
class TuningPlan:
    """The trials that a comparison has to run first."""

    trials: list[Arm]
    directory: ComparisonDirectory
    """The trials' runs, as a comparison of their own in `tuning/`."""
    short_rounds: int | None
    """The trials' length in the default search of learning rates, and else `None`."""
    kind: str
    """Whose scores decide: the `personal` models', or the `global` one's for left-out sites."""

    @classmethod
    def still_needed(cls, comparison: ComparisonDirectory, venue: Venue) -> Self | None:
        """Return the plan for `comparison`, or `None` if it needs no trials. It writes nothing."""
        design, earlier = comparison.manifest.design, comparison.manifest.rates
        if design.tuned_names:
            trials, rounds = grid_trials(design), None
        else:
            searched = earlier.chosen if earlier else {}
            arms = [
                arm
                for arm in design.arms_without_a_rate
                if arm.label not in searched and not comparison.has_runs_of(arm)
            ]
            if not arms:
                return None
            rounds = (earlier and earlier.rounds) or _short_rounds(arms)
            trials = rate_trials(arms, rounds, venue)
        directory = ComparisonDirectory.for_design(
            comparison.path / "tuning", design_of_trials(design, trials), may_leave_out=True
        )
        return cls(trials, directory, rounds, "global" if design.leaves_out_sites else "personal")

    def apply_to(self, comparison: ComparisonDirectory) -> None:
        """Schedule the comparison's runs with the best values, once the trials have run."""
        # SciPy is slow to import.
        from novalayer.experiments.analysis.comparison_summary import comparison_metric, summarise

        summary = summarise(self.directory)
        metric = comparison_metric(comparison.manifest.design, summary.begun_runs)
        summary = replace(summary, metric=metric)
        if self.short_rounds:
            self._apply_rates(summary, comparison)
        else:
            self._apply_listed_values(summary, comparison)

    def _apply_rates(self, summary: "ComparisonSummary", comparison: ComparisonDirectory) -> None:
        """Add to the earlier choices, by their metric. An arm with no score keeps its default."""
        earlier = comparison.manifest.rates
        rates = self._scored(summary, _metric_to_choose_by(summary, earlier))
        if earlier:
            chosen = earlier.chosen
            rates.trials[:0] = [trial for trial in earlier.trials if trial.arm in chosen]
        comparison.manifest.rates = rates
        comparison.reschedule(None)

    def _apply_listed_values(
        self, summary: "ComparisonSummary", comparison: ComparisonDirectory
    ) -> None:
        """Choose anew. On the same metric as before, the stored direction still holds."""
        earlier = comparison.manifest.tuning
        is_same_metric = earlier and earlier.metric == summary.metric.name
        metric = _metric_to_choose_by(summary, earlier if is_same_metric else None)
        tuning = self._scored(summary, metric)
        best = tuning.best
        for trial in tuning.trials:
            if trial.arm not in best:
                why = trial.problem or f"Its {metric.label} is not defined."
                raise NovalayerError(f"No trial of {trial.arm} has a score. The first: {why}")
        comparison.reschedule(tuning)

    def _scored(self, summary: "ComparisonSummary", metric: RunMetric) -> TuningResult:
        return TuningResult(
            metric=metric.name,
            direction=metric.direction,
            seeds=summary.schedule.seeds,
            trials=[self._scored_trial(arm, summary, metric) for arm in self.trials],
            rounds=self.short_rounds,
        )

    def _scored_trial(self, arm: Arm, summary: "ComparisonSummary", metric: RunMetric) -> Trial:
        seeds = summary.schedule.seeds
        result = next(result for result in summary.results if result.arm.label == arm.label)

        def mean(of: RunMetric) -> float | None:
            # A trial that fails with one seed must not win on the others.
            known = [s for s in result.validation_scores(of, self.kind) if s is not None]
            return fmean(known) if len(known) == len(seeds) else None

        problems = (summary.problems.get(result.arm.run_name(seed)) for seed in seeds)
        return Trial(
            arm=arm.untuned.label,
            values={"lr": arm.tuned["lr"]} if self.short_rounds else arm.tuned,
            score=mean(metric),
            loss=mean(LOSS) if self.short_rounds else None,
            problem=next(filter(None, problems), ""),
        )


def _metric_to_choose_by(summary: "ComparisonSummary", earlier: TuningResult | None) -> RunMetric:
    """Return that of `earlier`, or the comparison's, or the loss if that has no direction."""
    if earlier:
        return RunMetric(earlier.metric, earlier.direction)
    return summary.metric if summary.metric.sign else LOSS


def grid_trials(design: Design) -> list[Arm]:
    """Return the trials over the values that `tune` lists.

    Each arm gets `design.trials` of them, by default as many as the smallest grid has. An arm
    with a larger grid gets a fixed random draw from it. An exact fit may have nothing to tune.
    """
    arms = [arm for arm in design.arms if not is_exact(arm) or any(design.tuning_grid(arm))]
    grids = [design.tuning_grid(arm) for arm in arms]
    for name in design.tuned_names:
        if not any(name in point for grid in grids for point in grid):
            raise IgnoredSettingError(name, "it is to be tuned, and no algorithm has a use for it")
    budget = design.trials or max(min(map(len, grids)), 2)
    trials = []
    for arm, grid in zip(arms, grids, strict=True):
        if len(grid) < budget:
            raise SettingsError(
                f"Each algorithm gets {budget} trials, and {arm.label} has only {len(grid)} to "
                "choose from. Tune a setting that it has a use for, such as lr, with more values."
            )
        candidates = [arm.with_tuned(point) for point in grid]
        # Sorting by a digest draws at random, and keeps most of the draw when values are added.
        shuffled = sorted(candidates, key=lambda c: hashlib.sha256(c.label.encode()).digest())
        drawn = {candidate.label for candidate in shuffled[:budget]}
        trials += [candidate for candidate in candidates if candidate.label in drawn]
    return trials


def rate_trials(arms: Sequence[Arm], rounds: int, venue: Venue) -> list[Arm]:
    """Return the default search's trials, around the untuned rate of each arm's model."""
    trials = []
    for arm in arms:
        stops_early = RunSettings.resolve(arm.settings).training.patience
        short = arm if stops_early else arm.with_settings({"eval-every": 0})
        default = venue.default_rate(arm)
        rates = (float(f"{factor * default:.2g}") for factor in _RATE_FACTORS)
        trials += [short.with_tuned({"lr": rate, "rounds": rounds}) for rate in rates]
    return trials


def design_of_trials(design: Design, trials: Sequence[Arm]) -> Design:
    """Return a comparison of the trials, on validation samples and with seeds of its own."""
    taken = set(design.seed_list)
    unused = (seed for seed in range(_FIRST_SEED, 3 * MAX_RUNS) if seed not in taken)
    seeds = [next(unused) for _ in range(design.tune_seeds or 1)]
    variants = {}
    for trial in trials:
        settings = {name: value for name, value in trial.settings.items() if name != "seed"}
        if not any(numbers_among([settings.get("validation-fraction")])):
            settings["validation-fraction"] = _VALIDATION_FRACTION
        variants[trial.label] = settings
    return Design.model_validate({"variants": variants, "seeds": seeds, "metric": design.metric})


def _short_rounds(arms: Sequence[Arm]) -> int:
    """Return a quarter of the longest run's rounds, but at least ten, or all if it has fewer."""
    rounds = max(RunSettings.resolve(arm.settings).job.rounds for arm in arms)
    return min(rounds, max(rounds // 4, _FEWEST_ROUNDS))
