import re

from server_app.run_directory import RunDirectory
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
    assert page.count("<svg") == 3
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
