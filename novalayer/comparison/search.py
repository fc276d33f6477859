"""The trials that a comparison runs first, and the choice that follows from their scores."""

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from novalayer.comparison.directory import ComparisonDirectory
from novalayer.comparison.schedule import Cell
from novalayer.comparison.tuning import (
    Trial,
    Tuning,
    design_of_trials,
    rate_trials,
    short_rounds,
    trial_cells,
)
from novalayer.report.metric import LOSS, Metric
from task.common import NovalayerError

if TYPE_CHECKING:
    from novalayer.comparison.summary import Summary


@dataclass(frozen=True)
class Search:
    trials: list[Cell]
    directory: ComparisonDirectory
    """The trials' runs, as a comparison of their own."""
    rounds: int | None
    """Given for the default search of learning rates, whose trials are short."""

    @classmethod
    def still_needed(cls, comparison: ComparisonDirectory) -> Self | None:
        """Return the trials that must come before the comparison's runs. Writes nothing."""
        design, earlier = comparison.manifest.design, comparison.manifest.rates
        if design.tuned_names:
            trials, rounds = trial_cells(design), None
        else:
            searched = earlier.chosen if earlier else {}
            cells = [
                cell
                for cell in design.without_a_rate
                if cell.label not in searched and not comparison.has_runs_of(cell)
            ]
            if not cells:
                return None
            rounds = (earlier and earlier.rounds) or short_rounds(cells)
            trials = rate_trials(cells, rounds)
        path, of_trials = comparison.path / "tuning", design_of_trials(design, trials)
        return cls(
            trials, ComparisonDirectory.for_design(path, of_trials, may_leave_out=True), rounds
        )

    def choose_for(self, comparison: ComparisonDirectory) -> None:
        """Schedule the comparison's runs with the best values, once the trials have run."""
        from novalayer.comparison.summary import summarise  # SciPy is slow to import.

        summary, manifest = summarise(self.directory), comparison.manifest
        earlier = manifest.rates if self.rounds else manifest.tuning
        metric = summary.metric if summary.metric.sign else LOSS
        if earlier and (self.rounds or earlier.metric == summary.metric.name):
            metric = Metric(earlier.metric, earlier.direction)
        trials = [self._scored(cell, summary, metric) for cell in self.trials]
        if earlier and self.rounds:
            chosen = earlier.chosen
            trials = [trial for trial in earlier.trials if trial.line in chosen] + trials
        tuning = Tuning(
            metric=metric.name,
            direction=metric.direction,
            seeds=summary.schedule.seeds,
            trials=trials,
            rounds=self.rounds,
        )
        if self.rounds:  # A line without a score keeps its default rate, and the tables say so.
            manifest.rates = tuning
            comparison.adopt(None)
            return
        best = tuning.best
        for trial in trials:
            if trial.line not in best:
                why = trial.problem or f"Its {metric.label} is not defined."
                raise NovalayerError(f"No trial of {trial.line} has a score. The first: {why}")
        comparison.adopt(tuning)

    def _scored(self, cell: Cell, summary: "Summary", metric: Metric) -> Trial:
        seeds = summary.schedule.seeds
        line = next(line for line in summary.lines if line.cell.label == cell.label)

        def mean(of: Metric) -> float | None:
            """A trial that fails with one seed must not win on the others."""
            known = [score for score in line.validation_scores(of) if score is not None]
            return statistics.fmean(known) if len(known) == len(seeds) else None

        problems = (summary.problems.get(line.cell.run_name(seed)) for seed in seeds)
        return Trial(
            line=cell.untuned.label,
            values={"lr": cell.tuned["lr"]} if self.rounds else cell.tuned,
            score=mean(metric),
            loss=mean(LOSS) if self.rounds else None,
            problem=next(filter(None, problems), ""),
        )
