"""Writes a run's `report.html` and its figures from what its directory holds, finished or not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta

from novalayer.report.clients import accuracy_by_client, label_distribution, participation
from novalayer.report.curves import Series, accuracy_by_cost, curves
from novalayer.report.internals import algorithm_panels
from novalayer.report.panels import Panel, save
from novalayer.report.template import write_page
from novalayer.results import Run, held_out_name, last_scored, load_run
from server_app.run.directory import RunDirectory
from strategies.engine.state import id_order


def write_report(directory: RunDirectory, figure_format: str = "svg") -> None:
    run = load_run(directory.path)
    info = directory.info()
    write_page(
        directory.report,
        "run",
        run=run,
        panels=save(_panels(run, info.samples_moved), directory.path, figure_format),
        versions=info.versions,
        scored=last_scored(run),
        held_out=held_out_name(run),
        skipped=sum(bool(row["skipped"]) for row in run.metrics),
        dropped=_drops(run),
        by_reason=_by_reason,
        duration=timedelta(seconds=round(sum(row["seconds"] for row in run.metrics))),
    )


def _panels(run: Run, samples_moved: int) -> Iterator[Panel]:
    samples = f"{held_out_name(run)} samples"
    accuracy = _models(run, "accuracy")
    caption = f"Over all the clients' {samples}."
    yield Panel("accuracy", "Accuracy", caption, curves(accuracy, "Accuracy"))
    loss = [*_models(run, "loss"), Series("During training", [run.metrics], "train_loss", 7)]
    yield Panel("loss", "Loss", f"On the {samples}, and during training.", curves(loss, "Loss"))
    yield from accuracy_by_cost(accuracy)
    caption = f"On its own {samples}, in the last round that was scored."
    yield Panel("clients", "Each client's accuracy", caption, accuracy_by_client(run))
    caption = "Whose update counted in each round, and why the others' did not."
    yield Panel("participation", "Who took part", caption, participation(run))
    caption = "Each client's training samples, and how they divide among the classes."
    if samples_moved:
        caption += (
            f" {samples_moved} samples were moved to the smallest clients, because no Dirichlet "
            "draw gave them enough."
        )
    yield Panel("labels", "Label distribution", caption, label_distribution(run))
    yield from algorithm_panels(run)


def _models(run: Run, measure: str) -> list[Series]:
    shared, own = f"global_{measure}", f"personal_{measure}"
    series = [Series("Global model", [run.metrics], shared, 0)]
    if any(row[shared] != row[own] for row in run.metrics):
        series.append(Series("Personal models", [run.metrics], own, 1))
    return series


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
