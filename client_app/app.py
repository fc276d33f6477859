"""The ClientApp: takes each message through the policy layer to the client's steps, and back."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.batches.answering import answer_batch
from client_app.batches.summing import SumSlot
from client_app.nodes.node import Node, OwnNode
from client_app.nodes.simulated import SimulatedNode
from client_app.nodes.site import SiteNode
from client_app.policy.boundary import Boundary, boundary_for
from client_app.policy.error_replies import answer_safely
from client_app.process import PROCESS, in_ray_worker, time_limit
from client_app.steps import run_steps
from strategies.protocol import wire
from strategies.protocol.batches import BATCH
from strategies.protocol.messages import Instruction
from task.task import Task

OpenNode = Callable[[Message, Context, Boundary], Node]
Handler = Callable[[Message, Context], Message]
_Work = Callable[[Message, Context, Boundary, SumSlot | None], RecordDict]


def build_app(is_simulated: Callable[[], bool] = in_ray_worker) -> ClientApp:
    """Return the built-in ClientApp, which serves a simulated client and a site alike."""
    app = add_handlers(ClientApp(), _open_data_node, is_simulated)
    app.query("describe")(_handler(_describe, is_simulated))
    return app


def build_client_app(
    load_task: Callable[[Context], Task],
    *,
    state_dir: str | Path | None = None,
    device: str = "auto",
    app: ClientApp | None = None,
) -> ClientApp:
    """Return a ClientApp for your own Flower app, which answers every novalayer strategy.

    A client's id is the `name` or else the `partition-id` of its node config. Its files go to
    `state_dir/RUN-ID/CLIENT/`, and stay until you delete them. After the run, the file
    `personal.safetensors` there holds the tensors to lay over `result.arrays` for that client's
    personal model.

    Args:
        load_task: Returns the node's `Task`. It is called for each message that needs the model,
            and finds the server's `train_config` in `context.run_config`.
        state_dir: Where clients keep their state. The default is `~/.local/state/novalayer`. A
            node's `state-dir` overrides it.
        device: `auto` or a torch device. A node's `device` overrides it.
        app: An app of your own, with mods or other handlers, to add the handlers to.

    Example:
        >>> import numpy as np, torch
        >>> def load_task(context):
        ...     rng = np.random.default_rng(context.node_config["partition-id"])
        ...     inputs, labels = rng.normal(size=(40, 4)), rng.integers(3, size=40)
        ...     return Task(lambda: torch.nn.Linear(4, 3), (inputs, labels))
        >>> app = build_client_app(load_task)
    """
    open_node = partial(OwnNode, load=load_task, state_dir=state_dir, device=device)
    return add_handlers(app or ClientApp(), open_node, in_ray_worker)


def add_handlers(
    app: ClientApp, open_node: OpenNode, is_simulated: Callable[[], bool]
) -> ClientApp:
    """Have `app` answer every message type that asks for steps."""
    for register in (
        app.query("join"),
        app.train(),
        app.train("upload"),
        app.evaluate(),
        app.query("step"),
    ):
        register(_handler(partial(_answer_steps, open_node), is_simulated))
    return app


def _handler(work: _Work, is_simulated: Callable[[], bool]) -> Handler:
    def handle(message: Message, context: Context) -> Message:
        boundary = boundary_for(context, is_simulated())

        def answer(own: Message, slot: SumSlot | None = None) -> RecordDict | Error:
            steps = partial(work, own, context, boundary, slot)
            return answer_safely(steps, own, context, boundary)

        is_batch = boundary.is_simulation and BATCH in message.content
        reply = answer_batch(message, answer) if is_batch else answer(message)
        if in_ray_worker():
            PROCESS.collect_garbage()
        return Message(reply, reply_to=message)

    return handle


def _answer_steps(
    open_node: OpenNode,
    message: Message,
    context: Context,
    boundary: Boundary,
    slot: SumSlot | None,
) -> RecordDict:
    instruction = wire.unpack_header(message.content, Instruction)
    with time_limit(instruction.seconds):
        boundary.admit_message(message)
        return run_steps(instruction, open_node(message, context, boundary), slot)


def _describe(
    message: Message, context: Context, boundary: Boundary, _: SumSlot | None
) -> RecordDict:
    """Answer the one step that comes before a run has its settings and its encoding."""
    boundary.admit_message(message)
    info = _open_data_node(message, context, boundary).describe()
    return RecordDict({wire.HEADER: wire.pack_header(info)})


def _open_data_node(
    message: Message, context: Context, boundary: Boundary
) -> SimulatedNode | SiteNode:
    return (SimulatedNode if boundary.is_simulation else SiteNode)(message, context, boundary)


app = build_app()
