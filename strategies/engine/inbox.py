"""Sends messages and collects their replies, without ever blocking on one."""

import queue
import threading
from collections.abc import Sequence

from flwr.app import Error, Message
from flwr.serverapp import Grid

from strategies.engine.failures import REPLY_LOST
from task.log import log


class Inbox:
    """Pulls in daemon threads: Flower's pull blocks for minutes if a node dies while uploading."""

    def __init__(self, grid: Grid, poll_seconds: float) -> None:
        self._grid = grid
        self._poll_seconds = poll_seconds
        self._replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._closed = threading.Event()

    def send(self, requests: Sequence[Message], *, separately: bool) -> None:
        """Push `requests`. Pulled `separately`, a stuck reply cannot hold up the others."""
        if not requests:
            return
        pushed = set(self._grid.push_messages(requests))
        waiting = {}
        for request in requests:
            if request.metadata.message_id in pushed:
                waiting[request.metadata.message_id] = request
            else:
                self._give_up(request)
        for group in (
            [{key: request} for key, request in waiting.items()] if separately else [waiting]
        ):
            threading.Thread(target=self._watch, args=(group,), daemon=True).start()

    def collect(self, wait: float = 0.0) -> list[Message]:
        """Return the replies that have come, waiting up to `wait` seconds for the first."""
        replies: list[Message] = []
        try:
            while True:
                replies.append(self._replies.get(timeout=0 if replies else max(wait, 0)))
        except queue.Empty:
            return replies

    def close(self) -> None:
        self._closed.set()

    def _watch(self, waiting: dict[str, Message]) -> None:
        try:
            while waiting and not self._closed.is_set():
                self._pull(waiting)
                if waiting:
                    self._closed.wait(self._poll_seconds)
        except Exception as error:  # Flower raises on a reply that it cannot decode.
            log.debug("Pulling replies failed: %r", error)
            for request in waiting.values():
                self._give_up(request)

    def _pull(self, waiting: dict[str, Message]) -> None:
        for reply in self._grid.pull_messages(list(waiting)):
            if waiting.pop(reply.metadata.reply_to_message_id, None) is not None:
                self._replies.put(reply)

    def _give_up(self, request: Message) -> None:
        self._replies.put(Message(Error(REPLY_LOST), reply_to=request))
