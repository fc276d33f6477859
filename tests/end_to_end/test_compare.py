"""`novalayer compare` and `novalayer.run`, through real `flwr run` and Ray."""

import csv

import pytest

import novalayer as api
from tests.support.jobs import run_job, weights_files
from tests.support.processes import Background, novalayer

pytestmark = pytest.mark.slow

DESIGN = """
seeds = 1
clients = 3
rounds = 4
device = "cpu"
[variants.reckless]
lr = 1e9
[variants.ditto]
algorithm = "ditto"
"""


def test_a_killed_comparison_goes_on_and_a_failed_run_costs_only_itself(tmp_path):
    (tmp_path / "design.toml").write_text(DESIGN)
    out, command = tmp_path / "out", ["novalayer", "compare", tmp_path / "design.toml"]
    with Background(tmp_path / "log", *command, "--algorithms", "local", "--out", out) as first:
        first.wait_for("Run 2 of 3")
        first.wait_for("Run 3 of 3")
        first.wait_until((out / "runs/ditto-seed0/checkpoints/round-000002.safetensors").exists)
    assert "reckless-seed0 does not count: Training diverged" in novalayer("report", out)

    output = novalayer("resume", out, expect=1)
    assert "local, seed 0, is done already" in output
    assert "1 of 3 runs failed" in output
    lines = csv.DictReader((out / "summary.csv").read_text().splitlines())
    assert [(line["name"], line["seeds"]) for line in lines] == [
        ("local", "1"),
        ("reckless", "0"),
        ("ditto", "1"),
    ]
    unbroken = run_job(tmp_path / "unbroken", 3, algorithm="ditto", rounds=4)
    assert weights_files(out / "runs/ditto-seed0") == weights_files(unbroken.path)


@pytest.mark.long
def test_a_notebook_runs_a_job(tmp_path, capsys):
    run = api.run(out=tmp_path, clients=2, rounds=2, local_steps={0: 1, 1: 3}, device="cpu")
    assert run.finished
    assert {c: own["steps"] for c, own in run.metrics[-1]["clients"].items()} == {"0": 1, "1": 3}
    assert f"personal accuracy {run.personal_accuracy:.4f}" in capsys.readouterr().out
