"""Writes a comparison's `report.html` and its figures, finished or not."""

from collections.abc import Iterator
from pathlib import Path

import matplotlib

from novalayer.comparison.summary import Line, Summary
from novalayer.comparison.tables import table_of
from novalayer.report.clients import accuracy_spread, label_distribution
from novalayer.report.curves import Series, accuracy_by_cost, curves
from novalayer.report.panels import STYLE, Panel, drawn, save
from novalayer.report.template import write_page
from novalayer.results import Run


def write_comparison_report(summary: Summary, folder: Path, figure_format: str) -> Path:
    with matplotlib.rc_context(STYLE):
        panels = save(_panels(summary), folder / "figures", figure_format)
    settings = [run.settings for line in summary.lines for run in line.runs.values()]
    shared = {
        name: value
        for name, value in (settings or [summary.lines[0].cell.settings])[0].items()
        if name != "seed" and all(other.get(name) == value for other in settings)
    }
    report = folder / "report.html"
    write_page(
        report,
        "comparison",
        name=folder.name,
        summary=summary,
        table=table_of(summary),
        panels=panels,
        settings=shared,
    )
    return report


def _drawn_runs(line: Line) -> list[Run]:
    """Return the runs that the table counts. Until there is one, return those under way."""
    return [line.runs[seed] for seed in line.figures or line.runs]


def _panels(summary: Summary) -> Iterator[Panel]:
    runs = {line.cell.label: _drawn_runs(line) for line in summary.lines}

    def series(field: str) -> list[Series]:
        return [
            Series(label, [run.metrics for run in own], field, style)
            for style, (label, own) in enumerate(runs.items())
        ]

    own, first = series("personal_accuracy"), next((r for rs in runs.values() for r in rs), None)
    band = " Bands span the seeds." if len(summary.schedule.seeds) > 1 else ""
    samples = f"{summary.held_out} samples"
    yield from drawn(
        (
            "accuracy",
            "Accuracy",
            f"Each client's own model, on its {samples}.{band}",
            curves(own, "Accuracy"),
        ),
        (
            "clients",
            "Each client's accuracy",
            "After the last round. The left end is the clients that do worst.",
            accuracy_spread(runs),
        ),
        *accuracy_by_cost(own),
        (
            "global-accuracy",
            "The global model",
            f"On all the clients' {samples}, for the algorithms that have one.",
            curves(series("global_accuracy"), "Global accuracy"),
        ),
        ("loss", "Training loss", "During local training.", curves(series("train_loss"), "Loss")),
        (
            "labels",
            "Label distribution",
            f"In {first and first.path.name}. Each seed has its own split.",
            label_distribution(first) if first else None,
        ),
    )
