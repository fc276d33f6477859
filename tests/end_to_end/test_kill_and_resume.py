"""A few of the kills of `make test-kills`."""

import random

import pytest

from tests.support.jobs import run_job
from tests.support.kills import JOBS, assert_same_run, killed_and_resumed


@pytest.mark.parametrize(
    ("job", "moments"), [pytest.param("fednova", (1, 3), marks=pytest.mark.slow), ("flayer", (2,))]
)
def test_kill_9_and_resume_gives_the_unbroken_run(job, moments, tmp_path):
    rng = random.Random(0)
    moments = [moment + rng.random() for moment in moments]
    resumed = killed_and_resumed(tmp_path / "killed", job, moments, round_seconds=0.5)
    assert_same_run(resumed, run_job(tmp_path / "unbroken", **JOBS[job]).path)
