"""The figures of a comparison: for each run, and over the seeds."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from scipy import stats

from novalayer.comparison.design import Cell, Schedule
from novalayer.comparison.directory import ComparisonDirectory
from novalayer.results import Run, client_accuracies, held_out_name, load_run
from server_app.run.directory import RunDirectory
from task.common import NovalayerError

Figures = dict[str, float | None]

_CONFIDENCE = 0.95
_DEFAULT_TARGET = 0.95


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of Student's 95% confidence interval. One seed gives none."""
    count: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Estimate | None":
        known = [value for value in values if value is not None]
        if len(known) < 2:
            return cls(known[0], None, 1) if known else None
        quantile = float(stats.t.ppf((1 + _CONFIDENCE) / 2, len(known) - 1))
        margin = quantile * statistics.stdev(known) / math.sqrt(len(known))
        return cls(statistics.fmean(known), margin, len(known))


@dataclass(frozen=True)
class Line:
    cell: Cell
    runs: dict[int, Run]
    """Those that have begun, by seed."""
    figures: dict[int, Figures]
    """For those that have finished, by seed."""
    target: float | None

    def estimate(self, measure: str) -> Estimate | None:
        return Estimate.of(figures[measure] for figures in self.figures.values())


@dataclass(frozen=True)
class Summary:
    schedule: Schedule
    lines: list[Line]
    problems: dict[str, str]
    """The runs that do not count, each with the reason."""
    held_out: str


def summarise(directory: ComparisonDirectory) -> Summary:
    schedule = directory.manifest.schedule
    problems: dict[str, str] = {}
    begun = {cell.label: _load(directory, cell, problems) for cell in schedule.cells}

    def finished(cell: Cell | None) -> dict[int, Run]:
        runs = begun[cell.label] if cell else {}
        return {seed: run for seed, run in runs.items() if run.path.name not in problems}

    lines = []
    for cell in schedule.cells:
        baseline = finished(schedule.counterpart(cell, schedule.baseline))
        alone = finished(schedule.counterpart(cell, "local"))
        reached = Estimate.of(run.personal_accuracy for run in baseline.values())
        default = math.floor(100 * _DEFAULT_TARGET * reached.mean) / 100 if reached else None
        target = directory.manifest.design.target_accuracy or default
        figures = {
            seed: _figures(run, baseline.get(seed), alone.get(seed), target)
            for seed, run in finished(cell).items()
        }
        lines.append(Line(cell, begun[cell.label], figures, target))
    held_out = {held_out_name(run) for line in lines for run in line.runs.values()}
    return Summary(schedule, lines, problems, " or ".join(sorted(held_out)) or "test")


def _figures(run: Run, baseline: Run | None, alone: Run | None, target: float | None) -> Figures:
    accuracy = run.personal_accuracy
    other = baseline.personal_accuracy if baseline and baseline is not run else None
    by_client = sorted(client_accuracies(run).values())
    worst = by_client[: math.ceil(len(by_client) / 10)]
    return {
        "accuracy": accuracy,
        "global_accuracy": run.global_accuracy,
        "difference": None if accuracy is None or other is None else accuracy - other,
        "worst_tenth": statistics.fmean(worst) if worst else None,
        "better_than_alone": _share_better(run, alone) if alone and alone is not run else None,
        "rounds_to_target": None if target is None else _first_round_at(run, target),
        "bytes": float(sum(row["bytes_up"] + row["bytes_down"] for row in run.metrics)),
        "bytes_up": float(sum(row["bytes_up"] for row in run.metrics)),
        "seconds": float(sum(row["seconds"] for row in run.metrics)),
    }


def _first_round_at(run: Run, target: float) -> int | None:
    scored = (row for row in run.metrics if row["personal_accuracy"] is not None)
    return next((row["round"] for row in scored if row["personal_accuracy"] >= target), None)


def _share_better(run: Run, alone: Run) -> float | None:
    """A tie is not better. Runs that hold out different samples cannot be compared."""
    checksums = {RunDirectory(each.path).info().data_checksum for each in (run, alone)}
    fractions = {each.settings.get("validation-fraction", 0) for each in (run, alone)}
    ours, theirs = client_accuracies(run), client_accuracies(alone)
    better = [ours[client] > theirs[client] for client in ours.keys() & theirs.keys()]
    return statistics.fmean(better) if better and len(checksums) == len(fractions) == 1 else None


def _load(directory: ComparisonDirectory, cell: Cell, problems: dict[str, str]) -> dict[int, Run]:
    """Return the runs that have begun, and add those that do not count to `problems`."""
    runs = {}
    reasons = {}
    for seed in directory.manifest.schedule.seeds:
        if not directory.has_begun(cell, seed):
            reasons[seed] = "It has not begun."
            continue
        try:
            runs[seed] = load_run(directory.run_path(cell, seed))
        except NovalayerError as error:
            reasons[seed] = str(error)
    rounds = cell.rounds or min((len(r.metrics) for r in runs.values() if r.finished), default=0)
    for seed, run in runs.items():
        if not run.finished or len(run.metrics) != rounds:
            reasons[seed] = f"It has done {len(run.metrics)} of {rounds or 'its'} rounds."
    for seed, problem in sorted(reasons.items()):
        name = cell.run_name(seed)
        problems[name] = directory.manifest.failures.get(name, problem)
    return runs
