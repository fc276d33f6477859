"""Results, reports and comparisons for each objective, on runs of the real apps."""

import csv
import html
import re
import shutil

import numpy as np
import pytest

from novalayer import SettingsError, load_run
from novalayer.comparison import runner, tables
from novalayer.comparison.design import Design
from novalayer.comparison.directory import ComparisonDirectory
from novalayer.comparison.findings import Findings
from novalayer.comparison.summary import summarise
from novalayer.report import page, write_report
from novalayer.report.predictions import prediction_panels
from server_app.run.directory import RunDirectory
from task.common.errors import DamagedFileError
from task.common.names import client_id
from tests.support.jobs import run_job

SITES = ("Zürich", "北京医院", "<b>St.\x1bJohn")
OWN_TASK = """
import torch, novalayer

def data(client):
    x = torch.randn(16, 2, generator=torch.Generator().manual_seed(client.index))
    return torch.utils.data.TensorDataset(x, x[:, :1])

def make():
    return novalayer.FederatedTask(
        lambda: torch.nn.Linear(2, 1), data, loss=torch.nn.functional.mse_loss, metrics=METRICS
    )
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Return the settings of a small table. Nobody in Zürich is well."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("data") / "sites.csv"
    lines = ["site,x,state,dose,days,died"]
    for row in range(120):
        x, noise = rng.normal(size=2)
        state = "ill" if row % 3 == 0 or x + noise > 0 else "well"
        days = np.exp(noise - x)
        lines.append(f"{SITES[row % 3]},{x},{state},{50 + 9 * x + noise},{days},{row // 3 % 2}")
    path.write_text("\n".join(lines), encoding="utf-8")

    def settings(label, *others, **more):
        ignored = ",".join(sorted({"state", "dose", "days", "died"} - {label, *others}))
        given = {"dataset": str(path), "client-column": "site", "model": "linear", "rounds": 2}
        return given | {"label-column": label, "ignore-columns": ignored} | more

    return settings


@pytest.fixture
def report(monkeypatch):
    """Return a page's text, and its figures by name. It leaves out their slow rendering."""

    def write(directory):
        figures = {}

        def save(panels, *_):
            figures.update({panel.name: panel.figure for panel in panels if panel.figure})
            return []

        monkeypatch.setattr(page, "save", save)
        write_report(directory)
        text = re.sub(r"<.*?>", " ", directory.report.read_text(encoding="utf-8"), flags=re.S)
        return " ".join(html.unescape(text).split()), figures

    return write


@pytest.fixture(scope="module")
def patient(job, tmp_path_factory):
    settings = job("state", algorithm="ditto", rounds=30, patience=1, lr=5, positive_class="ill")
    return run_job(tmp_path_factory.mktemp("patient"), 3, **settings)


def test_with_patience_the_kept_round_stands_for_the_run(patient):
    run = load_run(patient.path)
    best = min(run.metrics, key=lambda row: row["personal_loss"])
    assert (run.finished, run.stopped_early, run.kept_round) == (True, True, best["round"])
    assert run.personal_metrics == run.kept["personal_metrics"] != best["personal_metrics"]
    assert run.global_accuracy == run.global_metrics["accuracy"] == run.kept["global_accuracy"]
    assert run.names == {client_id(name): name for name in SITES}
    assert run.model("Zürich").fc.bias.equal(run.model(client_id("Zürich")).fc.bias)


def test_with_patience_a_run_is_finished_only_with_its_result(patient, tmp_path):
    directory = RunDirectory(shutil.copytree(patient.path, tmp_path / "run"))
    directory.result.write_text("[")
    with pytest.raises(DamagedFileError, match=r"result\.json"):
        load_run(directory.path)
    directory.result.unlink()
    run = load_run(directory.path)
    assert (run.finished, run.kept_round) == (False, None)
    assert run.personal_metrics == run.metrics[-1]["personal_metrics"]


def test_a_report_explains_the_metrics_and_names_the_clients(patient, report):
    run = load_run(patient.path)
    text, figures = report(patient)
    shared, own = run.global_metrics, run.personal_metrics
    assert "The positive class is “ill”." in text
    assert "How often a sample that is “ill”" in text
    within = f"{run.kept['global_within_clients']['auc']:.3f} within clients"
    assert f"AUC {shared['auc']:.3f} {within} 0.500 {own['auc']:.3f} 0.500 How often" in text
    assert "the AUC is measured within that client" in text
    assert f"After round {run.kept_round}, on 30 test samples" in text
    assert re.search(r"Zürich 24 10 (\S+ ){7}(not defined ){2}(\S+ ){2}(not defined ){2}", text)
    assert r"<b>St.\x1bJohn 24 10" in text
    assert client_id("北京医院") not in text
    assert "not finished" not in text

    assert "北京医院" in [t.get_text() for t in figures["clients"].axes[0].get_xticklabels()]
    assert figures["accuracy"].axes[0].lines[-1].get_xdata()[0] == run.kept_round
    assert figures["roc"].legends[0].texts[1].get_text().endswith(f"AUC {own['auc']:.3f}")
    counts = {t.get_position(): int(t.get_text()) for t in figures["confusion"].axes[1].texts}
    assert counts[0, 0] / (counts[0, 0] + counts[1, 0]) == own["sensitivity"]


@pytest.mark.parametrize(
    ("columns", "more", "said", "drawn"),
    [
        (["dose"], {}, "the value of “dose”", "predicted-true clients score loss"),
        (
            ["died", "days"],
            {"time_column": "days"},
            "pairs within",
            "risk-groups clients score loss",
        ),
    ],
)
def test_a_report_has_only_the_figures_that_make_sense(
    job, report, columns, more, said, drawn, tmp_path
):
    text, figures = report(run_job(tmp_path, 3, **job(*columns, algorithm="pooled", **more)))
    assert list(figures) == drawn.split()
    assert said in text
    assert not re.search("accuracy|label counts|sent by|Personal", text)


def test_true_values_run_across_and_predictions_up(patient):
    run = load_run(patient.path)
    run.plots["global"] = {"predicted_true": {"edges": [0, 1, 2], "cells": [[1, 0, 7]]}}
    [panel] = prediction_panels(run, None, ["global"])
    [image] = panel.figure.axes[0].images
    assert (image.origin, image.get_array().tolist()) == ("lower", [[None, 7], [None, None]])


def compared(folder, nodes, **given):
    directory = ComparisonDirectory.for_design(folder, Design().overridden(given))
    for cell, seed in directory.manifest.schedule.jobs:
        directory.begin(cell, seed)
        run_job(directory.run_path(cell, seed), nodes, **cell.settings, seed=seed)
    return directory


def summed_up(directory, **changes):
    design = directory.manifest.design.overridden(changes)
    summary = summarise(ComparisonDirectory.for_design(directory.path, design))
    Findings.of(summary).write(directory.path)
    sheet = (directory.path / "summary.csv").read_text(encoding="utf-8")
    return tables.table_of(summary), list(csv.DictReader(sheet.splitlines()))


@pytest.fixture(scope="module")
def doses(job, tmp_path_factory):
    settings = job("dose", algorithms="pooled,local", seeds=1, baseline="local", rounds=4, lr=0.05)
    return compared(tmp_path_factory.mktemp("doses"), 3, **settings)


def test_a_comparison_is_on_the_headline_or_on_a_metric_where_lower_is_better(doses):
    runs = [load_run(doses.path / f"runs/{name}-seed0") for name in ("pooled", "local")]
    ours, theirs = (run.personal_metrics for run in runs)
    table, [pooled, _] = summed_up(doses)
    assert table.header[2:4] == ["R²", "vs local"]
    assert float(pooled["difference"]) == ours["r2"] - theirs["r2"] > 0
    assert (pooled["accuracy"], pooled["target_accuracy"], pooled["bytes"]) == ("", "", "")
    assert (doses.path / "summary.tex").read_text(encoding="utf-8").isascii()

    table, [pooled, _] = summed_up(doses, metric="mae")
    errors, alone = (
        np.array([run.metrics[-1]["clients"][c]["personal_metrics"]["mae"] for c in run.clients])
        for run in runs
    )
    reached = [row["personal_metrics"]["mae"] <= 1.05 * theirs["mae"] for row in runs[0].metrics]
    expected = ours | {
        "difference": ours["mae"] - theirs["mae"],
        "worst_tenth": errors.max(),
        "client_mean": errors.mean(),
        "better_than_alone": (errors < alone).mean(),
        "rounds_to_target": reached.index(True) + 1,
    }
    assert {name: float(pooled[name]) for name in expected} == pytest.approx(expected)
    assert (table.header[2], pooled["metric"]) == ("MAE", "mae")
    assert "A lower MAE is better." in table.note


def test_a_comparison_stops_after_a_run_that_lacks_its_metric(doses, tmp_path):
    folder = shutil.copytree(doses.path, tmp_path / "out")
    shutil.rmtree(folder / "runs/local-seed0")
    (folder / "runs/pooled-seed0/report.html").touch()
    with pytest.raises(SettingsError, match="these runs have r2, mae, rmse"):
        runner.run_comparison(doses.manifest.design.overridden({"metric": "auc"}), folder)
    assert not (folder / "runs/local-seed0").exists()


def test_a_run_that_stopped_early_counts_and_is_not_run_again(job, cli, tmp_path):
    given = job("state", algorithms="fedavg", seeds=1, rounds=30, patience=1, lr=5, metric="auc")
    directory = compared(tmp_path / "out", 3, **given, target=0.01)
    run = load_run(tmp_path / "out/runs/fedavg-seed0")
    RunDirectory(run.path).report.touch()
    output = cli("resume", directory.path)
    assert run.stopped_early
    assert "is done already" in output
    assert "on its test samples at the kept round" in output
    assert f"{run.personal_metrics['auc']:.3f}</a>" in (directory.path / "report.html").read_text()

    table, [line] = summed_up(directory)
    assert float(line["validation"]) == run.metrics[run.kept_round - 1]["personal_metrics"]["auc"]
    assert float(line["accuracy"]) == run.personal_accuracy
    assert "Rounds to 0.01" in table.header


@pytest.mark.parametrize(
    ("metrics", "title", "column"),
    [("None", "Loss", "loss"), ("lambda a, b: {'seconds': 7.0}", "Seconds", "personal_seconds")],
)
def test_a_task_goes_by_its_own_metric_or_its_loss(metrics, title, column, report, tmp_path):
    file = tmp_path / "own.py"
    file.write_text(OWN_TASK.replace("METRICS", metrics))
    given = {"task": f"{file}:make", "algorithms": "fedavg", "seeds": 1, "rounds": 1, "clients": 2}
    directory = compared(tmp_path / "out", 2, **given)
    run = load_run(directory.path / "runs/fedavg-seed0")
    value = run.personal_metrics.get("seconds", run.metrics[0]["personal_loss"])
    table, [line] = summed_up(directory)
    assert (table.header[2], float(line[column])) == (title, value)
    assert float(table.rows[0][2]) == pytest.approx(value, 1e-3)
    assert f"{title} {value:#.4g}" in report(RunDirectory(run.path))[0]

    file.write_text(file.read_text() + "\n")
    with pytest.raises(SettingsError, match=r"task = own\.py:make \(content"):
        summed_up(directory)
