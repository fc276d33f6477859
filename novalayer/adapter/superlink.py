"""Flower's SuperLink, with the checks of a node that it lacks, and deliveries that bear a kill.

Usage: python -m novalayer.adapter.superlink MOST_REPLY_BYTES SECRET_FILE [flower-superlink's own]

Flower 1.39 lets any key activate any other, which keeps that site from connecting. It takes a
node's word for whose reply it sends, and a reply of any size. It hands a message out once, and
forgets it when the reply is announced, so a node that is killed before its upload ends loses it.
It answers a pull at once, so a node has to keep asking.
"""

import importlib
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from flwr.app import Message
from flwr.common.constant import PUBLIC_KEY_HEADER
from flwr.proto import fleet_pb2, message_pb2
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import (
    NodeAuthServerInterceptor,
)
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.utils import get_metadata_bytes

from novalayer import __version__
from novalayer.adapter.about import HOLD_SECONDS, LARGEST_PART, LATE, METHOD, REPEAT, STAGE, About
from novalayer.adapter.access import SecretAuthentication
from novalayer.adapter.sweeper import Sweeper
from strategies.protocol.messages import PROTOCOL

_UPLOAD_SECONDS = 1.0

Handler = Callable[[Any, Any], Any]


@dataclass
class _Delivery:
    """A node's last message."""

    unanswered: fleet_pb2.PullMessagesResponse | None = None
    staged: str = ""
    """The id of the reply that is being uploaded."""
    uploaded: dict[str, int] = field(default_factory=dict)
    """The size of each part of that reply."""
    accepted: str = ""
    """The id of the last reply that was stored for the ServerApp."""
    news: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Interceptor(NodeAuthServerInterceptor):
    def __init__(self, most_reply_bytes: int, state_factory: LinkStateFactory) -> None:
        super().__init__(state_factory)
        self._most_reply_bytes = most_reply_bytes
        self._deliveries: dict[int, _Delivery] = {}
        self._state = state_factory.state()
        self.sweeper = Sweeper(self._state)
        store = self._state.store_message_and_object_tree

        def store_and_note(message: Message, *tree_and_session: Any) -> tuple[bool, list[str]]:
            is_stored, missing = store(message, *tree_and_session)
            if is_stored:
                self._note_stored(message)
            return is_stored, missing

        vars(self._state)["store_message_and_object_tree"] = store_and_note

    def _note_stored(self, message: Message) -> None:
        metadata = message.metadata
        self.sweeper.watch(message)
        if metadata.reply_to_message_id:
            self._delivery(metadata.src_node_id).accepted = metadata.message_id
        else:
            self._delivery(metadata.dst_node_id).news.set()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if details.method == METHOD:
            return grpc.unary_unary_rpc_method_handler(self._about)

        def extended(details: Any) -> Any:
            flowers = continuation(details)
            return flowers and grpc.unary_unary_rpc_method_handler(
                partial(self._serve, flowers.unary_unary, details.invocation_metadata),
                flowers.request_deserializer,
                flowers.response_serializer,
            )

        return super().intercept_service(extended, details)

    def _delivery(self, node: int) -> _Delivery:
        return self._deliveries.setdefault(node, _Delivery())

    def _about(self, public_key: bytes, _: object) -> bytes:
        knows_key = self._state.get_node_id_by_public_key(public_key) is not None
        about = About(time=time.time(), version=__version__, protocol=PROTOCOL, knows_key=knows_key)
        return about.model_dump_json().encode()

    def _serve(self, handler: Handler, headers: Any, request: Any, context: Any) -> Any:
        """Flower has checked the signature, and that a request's `node` is the signer's."""
        if not _speaks_for_itself(request, get_metadata_bytes(headers, PUBLIC_KEY_HEADER)):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "A node speaks only for itself")
        if not hasattr(request, "node"):
            return handler(request, context)
        delivery = self._delivery(request.node.node_id)
        if isinstance(request, fleet_pb2.PullMessagesRequest):
            response = self._pull(partial(handler, request, context), delivery, REPEAT in headers)
            if REPEAT in headers and response.messages_list:
                self._await_parts(response.message_object_trees[0])
            return response
        if isinstance(request, message_pb2.PushObjectRequest):
            self._count(request, delivery, context)
        elif isinstance(request, fleet_pb2.PushMessagesRequest) and STAGE in headers:
            return self._stage(request, delivery)
        elif isinstance(request, fleet_pb2.PushMessagesRequest):
            return self._push(partial(handler, request, context), request, delivery)
        elif isinstance(request, message_pb2.ConfirmMessageReceivedRequest):
            delivery.unanswered = None
            self._unstage(delivery)
        return handler(request, context)

    def _pull(self, pull: Callable[[], Any], delivery: _Delivery, repeats: bool) -> Any:
        give_up = time.monotonic() + HOLD_SECONDS * repeats
        while True:
            with delivery.lock:  # The pull of a node that was killed may still be waiting too.
                if repeats and self._is_awaited(delivery.unanswered):
                    return delivery.unanswered
                delivery.news.clear()
                response = pull()
                if response.messages_list:
                    self._unstage(delivery)
                    delivery.unanswered, delivery.uploaded = response, {}
                    delivery.news.set()
                    return response
            if not delivery.news.wait(give_up - time.monotonic()):
                return response

    def _await_parts(self, tree: message_pb2.ObjectTree) -> None:
        """Give the ServerApp a moment to upload, or the node would ask for each part in vain."""
        give_up = time.monotonic() + _UPLOAD_SECONDS
        for part in iterate_object_tree(tree):
            while self._state.object_store.get(part.object_id) == b"":
                if time.monotonic() > give_up:
                    return
                time.sleep(0.01)

    def _is_awaited(self, response: fleet_pb2.PullMessagesResponse | None) -> bool:
        if response is None:
            return False
        metadata = response.messages_list[0].metadata
        is_stored = metadata.message_id in self._state.get_message_ids_from_run_id(metadata.run_id)
        return is_stored and bool(time.time() < metadata.created_at + metadata.ttl)

    def _count(self, request: Any, delivery: _Delivery, context: Any) -> None:
        with delivery.lock:
            delivery.uploaded[request.object_id] = len(request.object_content)
            size = sum(delivery.uploaded.values())
        if size > self._most_reply_bytes:
            limit = f"max-reply-mb, {self._most_reply_bytes / 1e6:g}"
            print(f"Warning: Node {request.node.node_id} sent more than {limit}.", flush=True)
            context.abort(grpc.StatusCode.OUT_OF_RANGE, f"it is over the server's {limit}")

    def _stage(self, request: Any, delivery: _Delivery) -> fleet_pb2.PushMessagesResponse:
        """The same reply again needs only the parts that are still missing."""
        tree = request.message_object_trees[0]
        if delivery.unanswered is None or not self._is_awaited(delivery.unanswered):
            return fleet_pb2.PushMessagesResponse()  # The push that follows learns why.
        if tree.object_id != delivery.staged:
            self._unstage(delivery)
            delivery.staged, delivery.uploaded = tree.object_id, {}
        session = self._state.start_session(delivery.unanswered.messages_list[0].metadata.run_id)
        missing = self._state.preregister_object_tree(tree, session)
        return fleet_pb2.PushMessagesResponse(objects_to_push=missing, session_id=session)

    def _push(self, push: Callable[[], Any], request: Any, delivery: _Delivery) -> Any:
        """Announce a reply. Flower reports success even if it has discarded that reply."""
        reply = request.messages_list[0].metadata.message_id
        response = push()
        delivery.unanswered = None
        if reply != delivery.accepted:
            response.results[reply] = LATE
        elif reply == delivery.staged:
            delivery.staged = ""
        self._unstage(delivery)
        return response

    def _unstage(self, delivery: _Delivery) -> None:
        if delivery.staged:
            self._state.object_store.delete(delivery.staged)
        delivery.staged = ""


def _speaks_for_itself(request: object, signer: bytes | None) -> bool:
    if isinstance(request, fleet_pb2.ActivateNodeRequest):
        return request.public_key == signer
    if isinstance(request, fleet_pb2.PushMessagesRequest):
        return all(m.metadata.src_node_id == request.node.node_id for m in request.messages_list)
    return True


def main() -> None:
    most_reply_bytes, secret = int(sys.argv.pop(1)), Path(sys.argv.pop(1)).read_bytes()

    def interceptor(state_factory: LinkStateFactory) -> Interceptor:
        made = Interceptor(most_reply_bytes, state_factory)
        made.sweeper.start()
        return made

    command = vars(importlib.import_module("flwr.superlink.cli.flower_superlink"))
    changes = {
        "NodeAuthServerInterceptor": interceptor,
        "GRPC_MAX_MESSAGE_LENGTH": LARGEST_PART,
        "load_control_authn_plugin": partial(SecretAuthentication, secret),
    }
    assert changes.keys() <= command.keys()
    command.update(changes)
    command["flower_superlink"]()


if __name__ == "__main__":
    main()
