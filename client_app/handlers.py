"""Connects Flower's messages to a client."""

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.client import Client
from client_app.guard import IsSimulated, answer, time_limit
from client_app.node import Node
from client_app.process import PROCESS, in_ray_worker
from strategies.protocol import wire
from strategies.protocol.messages import Instruction

FindNode = Callable[[Message, Context, bool], Node]
Action = Callable[[Client], RecordDict]


def _handle(
    action: Action, find_node: FindNode, message: Message, context: Context, simulated: bool
) -> RecordDict:
    instruction = wire.unpack_header(message.content, Instruction)
    try:
        with time_limit(instruction.seconds):
            return action(Client(instruction, find_node(message, context, simulated)))
    finally:
        if in_ray_worker():
            PROCESS.collect_garbage()


def add_handlers(app: ClientApp, find_node: FindNode, is_simulated: IsSimulated) -> ClientApp:
    def handler(action: Action) -> Callable[[Message, Context], Message]:
        return partial(answer, partial(_handle, action, find_node), is_simulated)

    app.query("join")(handler(Client.join))
    app.train()(handler(Client.exchange))
    app.train("upload")(handler(Client.exchange))
    app.evaluate()(handler(Client.evaluate))
    return app
