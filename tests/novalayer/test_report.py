import re
from operator import itemgetter

import numpy as np
import pytest

from novalayer.report.curves import Series, curves
from novalayer.report.metric import ACCURACY
from server_app.run.directory import RunDirectory
from tests.support.jobs import run_job


def test_the_report_is_self_contained_and_keeps_text_as_text(cli, tmp_path):
    directory = run_job(tmp_path / "run", rounds=2, local_steps=1)
    spec = directory.info().spec
    directory.update_info(
        spec=spec.model_copy(update={"classes": ("--><script>$_$", *spec.classes[1:])})
    )
    directory.metrics.write_text(
        directory.metrics.read_text().replace('"dropped":{}', '"dropped":{"1":"<script>"}')
    )
    cli("report", "run")

    page = directory.report.read_text()
    assert page.count("<svg") == 13
    assert f"{directory.rows()[-1]['personal_accuracy']:.1%}" in page
    assert "<script" not in page
    assert "not finished" not in page
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )


def test_a_run_with_no_rounds_yet_has_a_report(cli, tmp_path):
    directory = RunDirectory.create(tmp_path / "run", {"rounds": 3})
    cli("report", "run")
    assert "not finished" in directory.report.read_text()


@pytest.mark.parametrize(
    ("algorithm", "present", "absent"),
    [("fednova", "fednova-work", "flayer-rates"), ("local", "clients", "accuracy-by-bytes")],
)
def test_the_figures_fit_the_algorithm_and_are_files_too(cli, algorithm, present, absent, tmp_path):
    job = {"algorithm": algorithm, "rounds": 4, "local_steps": "1..3", "drop_upload": 0.3}
    directory = run_job(tmp_path / "run", **job)
    cli("report", "run", "--figures", "pdf")
    assert (directory.path / f"figures/{present}.pdf").read_bytes().startswith(b"%PDF")
    assert not (directory.path / f"figures/{absent}.pdf").exists()
    drops = sum(len(row["dropped"]) for row in directory.rows())
    assert (
        f"Dropped {drops}&times;:</b> simulated loss of the upload" in directory.report.read_text()
    )


def test_a_curve_is_the_mean_over_the_rounds_that_all_seeds_have():
    def rows(*values):
        return [{"bytes_up": 3, "bytes_down": 7, "seconds": 1, "x": value} for value in values]

    series = Series("a", [rows(0.2, None, 0.5, 0.9), rows(0.4, None, 0.7)], itemgetter("x"), 0)
    [axes] = curves([series], ACCURACY, "bytes").axes
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[10, 0.3], [30, 0.6]])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {0.2, 0.4, 0.5, 0.7}
