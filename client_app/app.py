"""The built-in ClientApp, for a simulated client and for a site alike."""

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.controlled import ControlledSite
from client_app.data_nodes import DataNode, SimulatedNode, SiteNode
from client_app.guard import answer
from client_app.handlers import add_handlers
from client_app.policy import POLICY
from client_app.process import in_ray_worker
from strategies.protocol.messages import NodeInfo
from strategies.protocol.wire import HEADER, pack_header


def _find_node(message: Message, context: Context, simulated: bool) -> DataNode:
    if POLICY in context.node_config:
        return ControlledSite(message, context, simulated)
    return (SimulatedNode if simulated else SiteNode)(message, context, simulated)


def _describe(message: Message, context: Context, simulated: bool) -> RecordDict:
    node = _find_node(message, context, simulated)
    summary = node.summarise() if isinstance(node, SiteNode) and node.task.model else None
    device = node.device if simulated else None
    if device == "auto":
        from task.training.devices import choose_device

        device = str(choose_device(device))
    info = NodeInfo(**node.identity(), summary=summary, device=device)
    return RecordDict({HEADER: pack_header(info)})


def build_app(is_simulated: Callable[[], bool] = in_ray_worker) -> ClientApp:
    built = add_handlers(ClientApp(), _find_node, is_simulated)
    built.query("describe")(partial(answer, _describe, is_simulated))
    return built


app = build_app()
