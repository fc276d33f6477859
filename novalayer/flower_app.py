"""The ServerApp that `flwr run` starts: the built-in one, with a report at the end."""

from novalayer.report import write_report
from server_app.app import build_app

server = build_app(finish=write_report)
