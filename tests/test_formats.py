"""What an earlier release wrote must open, whole, in this one."""

import shutil

import numpy as np
import pytest

from novalayer.launch.runs import reopen
from novalayer.report.page import write_report
from novalayer.trained.export import open_model
from server_app.run.directory import RunDirectory
from tests.support.jobs import resume_job, rows_of
from tests.support.processes import REPOSITORY


@pytest.mark.parametrize("version", ["1"])
def test_a_released_run_resumes_to_the_released_model(version, tmp_path):
    released = REPOSITORY / "tests/formats" / version
    directory = RunDirectory.open(shutil.copytree(released / "run", tmp_path / "run"))
    write_report(directory)
    assert reopen(directory, {})[1].state.progress.round == 2

    resume_job(directory.path, 3)
    assert rows_of(directory.path)[:1] == rows_of(released / "run")
    assert [row["round"] for row in rows_of(directory.path)] == [1, 2, 3, 4]
    now, then = open_model(directory.path, "1"), open_model(released / "client-1.safetensors")
    assert now.card == then.card
    for name, tensor in then.weights.items():
        # Another processor rounds differently.
        np.testing.assert_allclose(now.weights[name], tensor, atol=1e-4)
