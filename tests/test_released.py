"""The released code, taken from git, against this code on this machine: byte for byte."""

import json
import subprocess
import sys

import pytest

from novalayer.trained.export import open_model
from tests.support.jobs import resume_job, run_job, untimed_rows, weights_files
from tests.support.processes import REPOSITORY, environment, run

pytestmark = pytest.mark.slow

RELEASE = "2d1b355"
COMMON = {
    "model": f"{REPOSITORY}/tests/formats/1/run/code/model.py:make_model",
    "max_samples": 400,
    "rounds": 4,
    "local_epochs": "1..2",
    "fraction": 0.75,
    "drop_broadcast": 0.15,
    "drop_upload": 0.15,
    "transfer_precision": "float16",
}
BASELINES = ("fedavg", "fedprox", "fedavg-ft", "fedper", "ditto", "local")
JOBS = {name: {"algorithm": name, "momentum": 0.9, **COMMON} for name in ("fednova", *BASELINES)}
JOBS["fednova"] |= {"server_momentum": 0.9, "prox_mu": 0.01, "drop_second_upload": 0.2}
JOBS["flayer"] = COMMON

# It runs in the released tree, with that tree's test helpers.
SCRIPT = """
import contextlib, json, sys
from pathlib import Path

import torch
from novalayer.trained.export import open_model
from tests.support.grid import round_of
from tests.support.jobs import run_job

assert Path(sys.modules["task"].__file__).is_relative_to(Path.cwd())
torch.set_num_threads(1)

def killing(client, request, deliver):
    reply = deliver()
    if round_of(request) > 2:
        raise KeyboardInterrupt
    return reply

for name, job in json.loads(sys.argv[1]).items():
    folder = Path("results", name).resolve()
    open_model(run_job(folder / "whole", **job).path, "1").write(folder / "1.safetensors")
    with contextlib.suppress(KeyboardInterrupt):
        run_job(folder / "killed", network=killing, **job)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    tree = tmp_path_factory.mktemp("released")
    git = ["git", "-c", "safe.directory=*", "archive", "--output", tree / "tree.tar", RELEASE]
    if subprocess.run(git, cwd=REPOSITORY, check=False).returncode:
        pytest.skip("Needs a clone with the project's history.")
    run("tar", "xf", "tree.tar", cwd=tree)
    run(sys.executable, "-c", SCRIPT, json.dumps(JOBS), cwd=tree, env=environment(PYTHONPATH=tree))
    return tree / "results"


def as_released(row):
    """Leave out the fields that the release did not have."""

    def older(fields):
        return {name: value for name, value in fields.items() if not name.endswith("_metrics")}

    return older(row) | {"clients": {client: older(own) for client, own in row["clients"].items()}}


@pytest.mark.parametrize("algorithm", JOBS)
def test_a_new_run_and_a_resumed_one_have_the_released_bytes(algorithm, released, tmp_path):
    then = released / algorithm
    assert not (then / "killed/model.safetensors").exists()
    for now in (run_job(tmp_path / "new", **JOBS[algorithm]), resume_job(then / "killed")):
        assert weights_files(now.path) == weights_files(then / "whole")
        assert list(map(as_released, untimed_rows(now.path))) == untimed_rows(then / "whole")
    open_model(tmp_path / "new", "1").write(tmp_path / "1.safetensors")
    assert (tmp_path / "1.safetensors").read_bytes() == (then / "1.safetensors").read_bytes()
