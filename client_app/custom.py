"""A ClientApp for someone's own Flower app."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client_app.handlers import add_handlers
from client_app.node import Node, federation_size, in_ray_worker, node_name, state_root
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
        load_task: Returns the node's `Task`. It is called for each message that needs the model.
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
    _message: Message,
    context: Context,
) -> Node:
    name = node_name(context)
    return Node(
        name=name,
        client=name,
        simulated=in_ray_worker(),
        federation_size=federation_size(context),
        folder=lambda run: state_root(context, state_dir) / run / name,
        load_task=partial(load_task, context),
        device=str(context.node_config.get("device", device)),
    )
