"""Delivers an exchange's messages. Replies come back in the requests' order, by a deadline."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from flwr.app import Message

from strategies.engine.backlog import MOST_WAITING_BYTES, Backlog
from strategies.engine.network import Inbox, Network
from strategies.protocol.messages import EVALUATE, UPLOAD

_RECENT_SECONDS = 0.25


@dataclass(frozen=True)
class Window:
    """Bounds what a simulation has in flight. Sites all work at once, and have a `Backlog`."""

    workers: int
    model_bytes: int

    @property
    def unfolded(self) -> int:
        """The most updates that may be requested and not yet folded."""
        return max(2 * self.workers, MOST_WAITING_BYTES // max(self.model_bytes, 1))

    def unanswered(self, recent_replies: int) -> int:
        """The most requests that may be queued.

        Flower starts queued messages in its own order, so a short queue is what lets the
        largest clients go first. Quick replies lengthen it, or the workers would starve.
        It also keeps Flower's dispatcher cheap, which scans the whole queue once for each node.
        """
        return 2 * self.workers + recent_replies


def deliver(
    network: Network,
    requests: Sequence[Message],
    deadline: float,
    window: Window | None,
    model_bytes: int = 0,
) -> Iterator[Message]:
    """Yield the replies that arrive before `deadline`, a time on the monotonic clock."""
    arrived: dict[str, Message] = {}
    recent: deque[float] = deque()
    sent = answered = 0
    poll_seconds = 0.005 if window else min(0.1 + 0.01 * len(requests), 1.0)

    def sendable(folded: int) -> int:
        """Return how many of the requests may have been sent by now."""
        if window is None:
            return len(requests)
        while recent and recent[0] < time.monotonic() - _RECENT_SECONDS:
            recent.popleft()
        # A second upload is no work, so the order in which they start does not matter.
        is_work = requests[0].metadata.message_type != UPLOAD
        queued = window.unanswered(len(recent)) if is_work else len(requests)
        end = min(answered + queued, len(requests))
        beyond = range(max(sent, folded + window.unfolded), end)
        return next((i for i in beyond if requests[i].metadata.message_type != EVALUATE), end)

    backlog = None if window else Backlog(model_bytes)
    with ExitStack() as stack:
        if backlog:
            stack.callback(backlog.close)
        inbox = stack.enter_context(closing(Inbox(network, poll_seconds, backlog)))
        for folded, request in enumerate(requests):
            while True:
                left = deadline - time.monotonic()
                end = sendable(folded)
                if left > 0 and end > sent:
                    inbox.send(requests[sent:end], separately=window is None)
                    sent = end
                ready = request.metadata.message_id in arrived
                for reply in inbox.collect(wait=0 if ready else min(left, _RECENT_SECONDS)):
                    arrived[reply.metadata.reply_to_message_id] = reply
                    recent.append(time.monotonic())
                    answered += 1
                if left <= 0:
                    inbox.close()
                if left <= 0 or request.metadata.message_id in arrived:
                    break
            if request.metadata.message_id in arrived:
                reply = arrived.pop(request.metadata.message_id)
                yield backlog.take(reply) if backlog else reply
