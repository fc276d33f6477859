"""A ClientApp for someone's own Flower app."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client_app.handlers import add_handlers
from client_app.node import Node, federation_size, node_name, state_root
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
    find_node = partial(_find_node, load_task, state_dir, device)
    return add_handlers(app or ClientApp(), find_node, in_ray_worker)


def _find_node(
    load_task: Callable[[Context], Task],
    state_dir: str | Path | None,
    device: str,
    message: Message,
    context: Context,
) -> Node:
    name, sent = node_name(context), message.content.config_records.get(CONFIG)
    if sent:  # Flower refuses a change to the run config of the context that it gave.
        context = copy.copy(context)
        context.run_config = {**context.run_config, **cast(Any, sent)}
    return Node(
        name=name,
        client=name,
        simulated=in_ray_worker(),
        federation_size=federation_size(context),
        folder=lambda run: state_root(context, state_dir) / run / name,
        load_task=partial(load_task, context),
        device=str(context.node_config.get("device", device)),
    )
