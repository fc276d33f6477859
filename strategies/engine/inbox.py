"""Sends messages and collects their replies, without ever blocking on one."""

import queue
import threading
from collections.abc import Sequence

from flwr.app import Error, Message
from flwr.serverapp import Grid

from strategies.engine.failures import REPLY_LOST
from task.common.log import log


class Inbox:
    """Pulls in daemon threads: Flower's pull blocks for minutes if a node dies while uploading."""

    def __init__(self, grid: Grid, poll_seconds: float) -> None:
        self._grid = grid
        self._poll_seconds = poll_seconds
        self._replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._together: dict[str, Message] = {}
        self._lock = threading.Lock()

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
        if separately:
            for key, request in waiting.items():
                threading.Thread(target=self._watch, args=({key: request},), daemon=True).start()
            return
        with self._lock:
            is_watched = bool(self._together)
            self._together |= waiting
        if waiting and not is_watched:
            threading.Thread(target=self._watch, args=(self._together,), daemon=True).start()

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
        """Pull until nothing is `waiting`. `send` may add to it until then."""
        with self._lock:
            asked = dict(waiting)
        while asked and not self._closed.is_set():
            settled = self._pull(asked)
            with self._lock:
                for key in settled:
                    del waiting[key]
                if not waiting:
                    return
            self._closed.wait(self._poll_seconds)
            with self._lock:
                asked = dict(waiting)

    def _pull(self, asked: dict[str, Message]) -> set[str]:
        """Return the requests that have a reply now."""
        open_ = dict(asked)
        try:
            for reply in self._grid.pull_messages(list(asked)):
                if open_.pop(reply.metadata.reply_to_message_id, None) is not None:
                    self._replies.put(reply)
        except Exception as error:  # Flower raises on a reply that it cannot decode.
            log.debug("Pulling replies failed: %r", error)
            while open_:
                self._give_up(open_.popitem()[1])
        return asked.keys() - open_.keys()

    def _give_up(self, request: Message) -> None:
        self._replies.put(Message(Error(REPLY_LOST), reply_to=request))
