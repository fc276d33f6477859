"""Writes a comparison's `report.html` and its figures, finished or not."""

from collections.abc import Iterator
from pathlib import Path

from novalayer.comparison.summary import Summary
from novalayer.comparison.tables import table_of
from novalayer.report.clients import accuracy_spread, label_distribution
from novalayer.report.curves import Series, accuracy_by_cost, curves
from novalayer.report.panels import Panel, save
from novalayer.report.template import write_page


def write_comparison_report(summary: Summary, folder: Path, figure_format: str) -> Path:
    settings = [run.settings for line in summary.lines for run in line.runs.values()]
    first = settings[0] if settings else summary.lines[0].cell.settings
    shared = {n: value for n, value in first.items() if all(s.get(n) == value for s in settings)}
    shared.pop("seed", None)
    report = folder / "report.html"
    panels = save(_panels(summary), folder, figure_format)
    table = table_of(summary)
    write_page(report, "comparison", summary=summary, table=table, panels=panels, settings=shared)
    return report


def _panels(summary: Summary) -> Iterator[Panel]:
    # The runs that the table counts. Until a line has one, those under way are drawn.
    runs = {
        line.cell.label: [line.runs[seed] for seed in line.figures or line.runs]
        for line in summary.lines
    }

    def series(field: str) -> list[Series]:
        return [
            Series(label, [run.metrics for run in own], field, style)
            for style, (label, own) in enumerate(runs.items())
        ]

    caption = f"Each client's own model, on its {summary.held_out} samples."
    if len(summary.schedule.seeds) > 1:
        caption += " Bands span the seeds."
    yield Panel("accuracy", "Accuracy", caption, curves(series("personal_accuracy"), "Accuracy"))
    caption = "After the last round. The left end is the clients that do worst."
    yield Panel("clients", "Each client's accuracy", caption, accuracy_spread(runs))
    yield from accuracy_by_cost(series("personal_accuracy"))
    caption = f"On all the clients' {summary.held_out} samples, for the algorithms that have one."
    figure = curves(series("global_accuracy"), "Global accuracy")
    yield Panel("global-accuracy", "The global model", caption, figure)
    figure = curves(series("train_loss"), "Loss")
    yield Panel("loss", "Training loss", "During local training.", figure)
    first = next((own[0] for own in runs.values() if own), None)
    if first:
        caption = f"In {first.path.name}. Each seed has its own split."
        yield Panel("labels", "Label distribution", caption, label_distribution(first))
