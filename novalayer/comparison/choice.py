"""Chooses the metric that a comparison is on."""

from collections.abc import Sequence

from novalayer.comparison.design import Design
from novalayer.report.metric import ACCURACY, Metric, metrics_of
from novalayer.results import Run, final_row
from task.common import SettingsError


def choose_metric(design: Design, runs: Sequence[Run]) -> Metric:
    """Return the one that was asked for, or else the headline of the first run that was scored."""
    first = next((run for run in runs if final_row(run)), None)
    if first:
        check_scored(design, first)
    if design.metric:
        return Metric.in_run(design.metric, first) if first else Metric(design.metric)
    return metrics_of(first)[0] if first else ACCURACY


def check_scored(design: Design, run: Run) -> None:
    """Refuse to compare on what the runs do not measure. Only a scored run can tell."""
    if not final_row(run):
        return
    known = dict.fromkeys([*(metric.name for metric in metrics_of(run)), "loss"])
    if design.metric not in (None, *known):
        raise SettingsError(
            f"metric is {design.metric}, and these runs have {', '.join(known)}. Repeat the "
            "comparison with one of those and the same `out`: finished runs are kept."
        )
    metric = Metric.in_run(design.metric, run) if design.metric else metrics_of(run)[0]
    if design.target is not None and not metric.sign:
        raise SettingsError(
            f"target is given, and the task does not declare whether a higher {metric.label} is "
            "better. Give it higher_is_better, or repeat the comparison without target."
        )
    if (design.target or 0) > 1 and (metric.is_percentage or metric.is_up_to_one):
        raise SettingsError(
            f"target is {design.target:g}, and the {metric.label} is at most 1: write 90% as 0.9. "
            "Repeat the comparison with the same `out`: finished runs are kept."
        )
