"""Writes a run's `report.html` and its figures from what its directory holds, finished or not."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from operator import itemgetter

from novalayer.comparison.directory import MANIFEST
from novalayer.report import wording
from novalayer.report.baseline import baseline_at, baseline_of, baseline_rules, shortfalls
from novalayer.report.clients import label_distribution, participation, scores_by_client
from novalayer.report.curves import Series, curves, file_stem
from novalayer.report.headline import against_alone, interval_of
from novalayer.report.internals import algorithm_panels, upload_share
from novalayer.report.metric import (
    KINDS,
    LOSS,
    Metric,
    is_pooled,
    kinds_of,
    leading,
    metrics_of,
    scored_count,
    untrained,
)
from novalayer.report.panels import MODEL_NAMES, Panel, save
from novalayer.report.predictions import prediction_panels
from novalayer.report.template import write_page
from novalayer.results import Run, final_held_out_name, final_row, held_out_name, load_run
from server_app.run.caveats import (
    INVENTED,
    invented_clients_note,
    privacy_note,
    worse_than_chance_note,
)
from server_app.run.directory import RunDirectory, RunInfo
from strategies.engine.state import id_order
from task.common import list_few
from task.data.checks.findings import percent


def write_report(
    directory: RunDirectory, figure_format: str = "svg", alone: Run | None = None
) -> None:
    """`alone` is a run of `local` on the same samples, to set each client's score beside."""
    run = load_run(directory.path)
    info = directory.info()
    metrics, scored = metrics_of(run), final_row(run)
    checks = directory.checks()
    write_page(
        directory.report,
        "run",
        run=run,
        panels=save(_panels(run, info, metrics[0]), directory.path, figure_format),
        versions=info.versions,
        scored=scored,
        held_out=final_held_out_name(run),
        scored_count=partial(scored_count, run),
        untrained=untrained(run),
        worse_than_chance=worse_than_chance_note(scored, run.names) if scored else "",
        goal=wording.goal(info.spec),
        method=wording.method(run.settings.get("algorithm", "flayer")),
        upload_share=upload_share(run),
        interval=partial(interval_of, run),
        against_alone=against_alone(run, alone, metrics[0]) if alone else "",
        is_compared=(directory.path.parent.parent / MANIFEST).exists(),
        has_classes=bool(info.spec and info.spec.objective == "classes" and run.classes),
        is_pooled=is_pooled(run),
        metrics=metrics,
        leading=leading(metrics),
        client_metrics=_told_by_clients(run, metrics),
        kinds=kinds_of(run),
        model_names=MODEL_NAMES,
        meaning=partial(wording.meaning, metrics=metrics, spec=info.spec),
        notes=_pooling_notes(run, metrics, info),
        client_mean=partial(_client_mean, run),
        baseline=partial(baseline_of, run),
        baseline_at=partial(baseline_at, run),
        baseline_rules=baseline_rules(run, info.spec),
        shortfalls=list(shortfalls(run, info.spec)),
        invented=invented_clients_note(run.settings),
        privacy=privacy_note(run.settings, run.epsilon),
        findings=[finding for finding in checks.findings if finding.topic != INVENTED],
        columns=checks.columns,
        percent=percent,
        named=partial(_named, run),
        skipped=sum(bool(row["skipped"]) for row in run.metrics),
        dropped=_drops(run),
        by_reason=_by_reason,
        duration=timedelta(seconds=round(sum(row["seconds"] for row in run.metrics))),
    )


def _pooling_notes(run: Run, metrics: list[Metric], info: RunInfo) -> list[str]:
    notes = [wording.pooling_note(metric, metrics, info.spec, kinds_of(run)) for metric in metrics]
    sites = sorted(client.name for client in info.clients.values() if not client.shares_histograms)
    if sites and not final_row(run).get("within_clients"):
        notes.append(
            f"{list_few(sites)} shared no histograms in this run. So its metrics other than "
            "accuracy are means of the sites' own values, and some plots are missing."
        )
    return notes


def _panels(run: Run, info: RunInfo, metric: Metric) -> Iterator[Panel]:
    kinds = kinds_of(run)

    def series(of: Metric) -> list[Series]:
        return [
            Series(MODEL_NAMES[kind], [run.metrics], partial(of.at, kind=kind), KINDS.index(kind))
            for kind in kinds
        ]

    yield from prediction_panels(run, info.spec, kinds)
    when = "with the kept round's models" if run.kept else "in the last round that was scored"
    caption = f"On its own {final_held_out_name(run)} samples, {when}."
    figure = scores_by_client(run, metric, kinds)
    yield Panel("clients", f"Each client's {metric.label}", caption, figure)
    samples = f"{held_out_name(run)} samples"
    if metric != LOSS and sum(bool(row["evaluated"]) for row in run.metrics) > 1:
        figure = curves(series(metric), metric, kept=run.kept_round)
        caption = f"Over all the clients' {samples}, round by round."
        yield Panel(file_stem(metric), metric.title, caption, figure)
    training = Series("During training", [run.metrics], itemgetter("train_loss"), 7)
    if len(run.metrics) > 1:
        figure = curves([*series(LOSS), training], LOSS, kept=run.kept_round)
        yield Panel("loss", "Loss", f"On the {samples}, and during training.", figure)
    if not is_pooled(run):
        if _is_uneven(run):
            caption = "Whose update counted in each round, and why the others' did not."
            yield Panel("participation", "Who took part", caption, participation(run))
        yield _labels(run, info)
    yield from algorithm_panels(run, info.blocks)


def _is_uneven(run: Run) -> bool:
    return any(len(row["aggregated"]) != len(run.clients) for row in run.metrics)


def _labels(run: Run, info: RunInfo) -> Panel:
    caption = "Each client's training samples, and how they divide among the classes."
    if info.samples_moved:
        caption += (
            f" {info.samples_moved} samples were moved to the smallest clients, because no "
            "Dirichlet draw gave them enough."
        )
    return Panel("labels", "Label distribution", caption, label_distribution(run, info.spec))


def _told_by_clients(run: Run, metrics: list[Metric]) -> list[Metric]:
    """A site tells only some of its own scores, or none."""
    entries = final_row(run).get("clients", {}).values()
    return [m for m in metrics if any(m.is_told(own, kind) for own in entries for kind in KINDS)]


def _client_mean(run: Run, metric: Metric, kind: str) -> float | None:
    values = metric.by_client(run, kind).values()
    return statistics.fmean(values) if values else None


def _named(run: Run, clients: Iterable[str]) -> list[str]:
    return [run.names.get(client, client) for client in clients]


def _by_reason(dropped: Mapping[str, str]) -> dict[str, list[str]]:
    clients = defaultdict(list)
    for client in sorted(dropped, key=id_order):
        clients[dropped[client]].append(client)
    return clients


def _drops(run: Run) -> list[tuple[str, int, list[str]]]:
    """Return each reason with how often it was given, and to whom. The commonest is first."""
    clients = defaultdict(list)
    for row in run.metrics:
        for client, reason in row["dropped"].items():
            clients[reason].append(client)
    drops = [(why, len(ids), sorted(set(ids), key=id_order)) for why, ids in clients.items()]
    return sorted(drops, key=lambda drop: -drop[1])
