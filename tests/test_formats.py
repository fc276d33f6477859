"""What an earlier release wrote must open, whole, in this one, and its programs must run."""

import csv
import shutil

import numpy as np
import pytest

from client_app.app import app
from novalayer import load_run
from novalayer.comparison.directory import ComparisonDirectory
from novalayer.comparison.runner import sum_up
from novalayer.deploy.kit import ServerKit, SiteKit
from novalayer.launch.runs import reopen
from novalayer.report.page import write_report
from novalayer.trained.export import open_model
from novalayer.trained.predict import predict_csv
from server_app.app import serve
from server_app.run.directory import RunDirectory
from strategies.engine.network import Network
from task.data.samples import ReadOptions
from tests.support.grid import LocalGrid
from tests.support.jobs import resume_job, rows_of
from tests.support.processes import REPOSITORY

RELEASED = REPOSITORY / "tests/formats/1"


@pytest.mark.parametrize(
    ("run", "client", "export"),
    [("run", "1", "client-1.safetensors"), ("fednova-run", None, "fednova.safetensors")],
)
def test_a_released_run_resumes_to_the_released_model(run, client, export, tmp_path):
    directory = RunDirectory.open(shutil.copytree(RELEASED / run, tmp_path / "run"))
    write_report(directory)
    assert reopen(directory, {})[1].state.progress.round == 2

    resume_job(directory.path, 3)
    assert rows_of(directory.path)[:1] == rows_of(RELEASED / run)
    assert [row["round"] for row in rows_of(directory.path)] == [1, 2, 3, 4]
    now, then = open_model(directory.path, client), open_model(RELEASED / export)
    assert now.card == then.card
    for name, tensor in then.weights.items():
        # Another processor rounds differently. test_released.py compares the bytes.
        np.testing.assert_allclose(now.weights[name], tensor, atol=1e-4)


def test_a_released_export_predicts_the_same(tmp_path):
    pixels = (np.arange(12 * 64).reshape(12, 8, 8) ** 2 % 251).astype(np.uint8)
    np.savez(tmp_path / "images.npz", x=pixels)
    code = f"{RELEASED}/fednova-run/code/model.py:make_model"
    trained = open_model(RELEASED / "fednova.safetensors")
    text = predict_csv(
        trained, tmp_path / "images.npz", code=code, device="cpu", options=ReadOptions()
    )
    assert text == (RELEASED / "predictions.csv").read_text()


def test_a_released_comparison_sums_up_the_same(tmp_path):
    folder = shutil.copytree(RELEASED / "comparison", tmp_path / "comparison")
    (folder / "summary.csv").unlink()
    sum_up(ComparisonDirectory.open(folder))
    now, then = ((f / "summary.csv").read_text() for f in (folder, RELEASED / "comparison"))
    assert now == then
    assert [row["seeds"] for row in csv.DictReader(now.splitlines())] == ["1", "1"]


def test_a_released_federation_trains_on_a_released_partition(tmp_path):
    assert ServerKit.open(RELEASED / "federation/server").config.sites == ["a", "b"]
    nodes = [
        {
            "name": SiteKit.open(RELEASED / "federation/sites" / site).config.name,
            "data": str(RELEASED / "partition" / client),
            "state-dir": str(tmp_path / site),
            "device": "cpu",
        }
        for site, client in ("a0", "b1")
    ]
    config = {"out": str(tmp_path / "run"), "expected-sites": "a,b", "rounds": 1}
    run = load_run(serve(Network(LocalGrid(app, nodes)), config, print).path)
    assert sum(c["samples"] + c["test_samples"] for c in run.clients.values()) == 40
    assert run.metrics[0]["aggregated"] == ["0", "1"]
