"""The ServerApp that `flwr run` starts: the built-in one, with a report at the end."""

from server_app.app import build_app
from server_app.run.directory import RunDirectory


def _write_report(directory: RunDirectory) -> None:
    from novalayer.report.page import write_report  # matplotlib is slow to import.

    write_report(directory)


server = build_app(finish=_write_report)
