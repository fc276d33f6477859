"""A run's self-contained HTML report."""

from novalayer.results import Run
from server_app.run.directory import RunDirectory


def write_report(
    directory: RunDirectory, figure_format: str = "svg", alone: Run | None = None
) -> None:
    from novalayer.report import page  # matplotlib is slow to import.

    page.write_report(directory, figure_format, alone)
