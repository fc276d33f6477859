"""The client's side: one call."""

from myapp.task import make_task
from novalayer import build_client_app

app = build_client_app(lambda context: make_task(int(context.node_config["partition-id"])))
