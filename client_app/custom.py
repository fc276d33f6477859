"""A ClientApp for someone's own Flower app."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.clientapp import ClientApp

from client_app.handlers import add_handlers
from client_app.node import Node
from client_app.process import in_ray_worker
from strategies.protocol.wire import CONFIG
from task.task import Task


def build_client_app(
    load_task: Callable[[Context], Task],
    *,
    state_dir: str | Path | None = None,
    device: str = "auto",
    app: ClientApp | None = None,
) -> ClientApp:
    """Return a ClientApp that answers every novalayer strategy.

    A client's id is the `name` or else the `partition-id` of its node config.

    Args:
        load_task: Returns the node's `Task`. It is called for each message that needs the model,
            and finds the server's `train_config` in `context.run_config`.
        state_dir: Where clients keep their state, in one folder per run. The default is
            `~/.local/state/novalayer`. A node's `state-dir` overrides it.
        device: `auto` or a torch device. A node's `device` overrides it.
        app: An app of your own, with mods or other handlers, to add the handlers to.
    """

    class OwnNode(Node):
        default_state_dir, default_device = state_dir, device

        def load_task(self) -> Task:
            # A copy, because Flower refuses a change to the run config of its own context.
            context = copy.copy(self.context)
            sent: Any = self.message.content.config_records.get(CONFIG, {})
            context.run_config = {**context.run_config, **sent}
            return load_task(context)

    return add_handlers(app or ClientApp(), OwnNode, in_ray_worker)
