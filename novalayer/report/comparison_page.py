"""Writes a comparison's `report.html` and its figures, finished or not."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

from novalayer.comparison.findings import Findings
from novalayer.comparison.leader import gains_at_clients, leader_of
from novalayer.comparison.site_tables import site_tables
from novalayer.comparison.summary import Summary
from novalayer.report import wording
from novalayer.report.clients import label_distribution, score_spread
from novalayer.report.curves import Reader, Series, by_cost, curves, file_stem
from novalayer.report.metric import LOSS, is_pooled, kinds_of
from novalayer.report.panels import Panel, save
from novalayer.report.template import write_page
from novalayer.results import held_out_name

_MOST_CLIENTS = 1000


def write_comparison_report(findings: Findings, folder: Path, figure_format: str) -> Path:
    summary = findings.summary
    settings = [run.settings for line in summary.lines for run in line.runs.values()]
    first = settings[0] if settings else summary.lines[0].cell.settings
    shared = {n: value for n, value in first.items() if all(s.get(n) == value for s in settings)}
    shared.pop("seed", None)
    leader = leader_of(summary)
    algorithms = dict.fromkeys(line.cell.algorithm for line in summary.lines)
    report = folder / "report.html"
    write_page(
        report,
        "comparison",
        summary=summary,
        findings=findings,
        sites=site_tables(summary, findings.scores, _MOST_CLIENTS),
        panels=save(_panels(summary), folder, figure_format),
        settings=shared,
        methods={name.rpartition(":")[2]: wording.method(name) for name in algorithms},
        leader=leader,
        gains=gains_at_clients(leader, summary, findings.scores) if leader else "",
        goal=wording.goal(summary.spec),
        meaning=wording.meaning(summary.metric, summary.metrics, summary.spec)
        if summary.spec
        else "",
    )
    return report


def _panels(summary: Summary) -> Iterator[Panel]:
    # The runs that the table counts. Until a line has one, those under way are drawn.
    runs = {
        line.cell.label: [line.runs[split] for split in line.figures or line.runs]
        for line in summary.lines
    }
    every = [run for own in runs.values() for run in own]
    metric, stem = summary.metric, file_stem(summary.metric)

    def series(read: Reader, *, with_pooled: bool = True) -> list[Series]:
        return [
            Series(label, [r.metrics for r in own if with_pooled or not is_pooled(r)], read, style)
            for style, (label, own) in enumerate(runs.items())
        ]

    samples = f"{' or '.join(sorted(set(map(held_out_name, every))))} samples"
    caption = f"Each client's own model, on its {samples}."
    if len(summary.schedule.splits) > 1:
        caption += f" Bands span the {'runs' if summary.schedule.folds else 'seeds'}."
        if any(run.stopped_early for run in every):
            caption += " A curve ends where its first seed stopped."
    has_curves = any(sum(bool(row["evaluated"]) for row in run.metrics) > 1 for run in every)
    if has_curves:
        yield Panel(stem, metric.title, caption, curves(series(metric.at), metric))
    caption = f"{summary.when.capitalize()}."
    caption += " The left end is the clients that do worst." if metric.sign else ""
    yield Panel("clients", f"Each client's {metric.label}", caption, score_spread(runs, metric))
    yield from by_cost(series(metric.at, with_pooled=False), series(metric.at), metric)
    if has_curves and any(kinds_of(run) != ["global"] for run in every):
        caption = f"On all the clients' {samples}, for the algorithms that have one."
        figure = curves(series(partial(metric.at, kind="global")), metric)
        yield Panel(f"global-{stem}", "The global model", caption, figure)
    figure = curves(series(itemgetter("train_loss")), LOSS)
    yield Panel("loss", "Training loss", "During local training.", figure)
    first = next((run for run in every if not is_pooled(run)), None)
    if first:
        caption = f"In {first.path.name}. Each seed has its own split."
        yield Panel(
            "labels", "Label distribution", caption, label_distribution(first, summary.spec)
        )
