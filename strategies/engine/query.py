"""Asks every node one question as it connects, and waits for the ones that are expected."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Generic, TypeVar

from flwr.app import Error, Message, RecordDict
from pydantic import ValidationError

from strategies.engine.failures import RunError, reason_for
from strategies.engine.network import Inbox, Network
from strategies.protocol.messages import Identity, QueryError, plain_text
from strategies.protocol.reasons import BadMessageError, Cause
from strategies.protocol.wire import unpack_header
from task.common.log import log

AnswerT = TypeVar("AnswerT", bound=Identity)

_ASK_AGAIN_SECONDS = 20.0
_REMIND_SECONDS = 15.0
# More nodes than this are a simulation that has yet to say so, and need no thread each.
_MOST_SITES_AT_ONCE = 200


class NodeQuery(Generic[AnswerT]):
    def __init__(
        self,
        network: Network,
        message_type: str,
        question: RecordDict,
        answer_type: type[AnswerT],
        admit: Callable[[int, AnswerT], None],
        timeout: float,
        simulated: bool = False,
    ) -> None:
        """`admit` takes each node's answer, and raises `BadMessageError` to refuse it."""
        self._network, self._message_type, self._question = network, message_type, question
        self._answer_type, self._admit, self._timeout = answer_type, admit, timeout
        self._inbox = Inbox(network, poll_seconds=0.1)
        self._asked: dict[str, int] = {}
        self._next_question: dict[int, float] = {}
        self._registered: dict[int, str] = {}
        self.simulated = simulated
        self.connected: set[int] = set()
        self.refused: dict[str, str] = {}

    @property
    def busy(self) -> bool:
        """Whether a connected node has yet to answer."""
        return not self.connected.isdisjoint(self._asked.values())

    def poll(self, wait: float = 0.0, at_most: int | None = None) -> None:
        """Ask the nodes that are new, and take the answers that have come."""
        self.connected = self._network.nodes()
        now = time.monotonic()
        new = [node for node in self.connected if self._next_question.get(node, 0) <= now]
        if at_most is not None:
            new = new[: max(at_most - len(self._next_question), 0)]
        if new:
            self._registered |= self._network.registered_names()
            ttl = self._timeout
            questions = [Message(self._question, n, self._message_type, ttl=ttl) for n in new]
            may_be_sites = not self.simulated and len(new) <= _MOST_SITES_AT_ONCE
            self._inbox.send(questions, separately=may_be_sites)
            self._asked |= {q.metadata.message_id: q.metadata.dst_node_id for q in questions}
            self._next_question |= dict.fromkeys(new, math.inf)
        for reply in self._inbox.collect(wait):
            self._take(self._asked.pop(reply.metadata.reply_to_message_id), reply)

    def wait_for(
        self,
        missing: Callable[[], str | None],
        *,
        required: Collection[str] | None,
        at_most: int | None = None,
    ) -> None:
        """Poll until nobody is `missing`, and every connected node has answered.

        The refusal of a `required` node ends the wait. `None` requires every node.
        """
        started = reminded = time.monotonic()
        self.poll(at_most=at_most)
        while True:
            who, now = missing(), time.monotonic()
            late = now - started > self._timeout
            fatal = {n: why for n, why in self.refused.items() if required is None or n in required}
            if fatal and (late or self.simulated or not self.busy):
                lines = [f"Client {name} cannot take part: {why}" for name, why in fatal.items()]
                raise RunError("\n".join(lines[:1] if self.simulated else lines))
            if who is None and (late or not self.busy):
                return
            if late:
                refusals = "".join(f" Refused {name}: {why}" for name, why in self.refused.items())
                raise RunError(f"Still missing after {self._timeout:g} s: {who}.{refusals}")
            if who and not self.simulated and now - reminded > _REMIND_SECONDS:
                log.info("Waiting for %s.", who)
                reminded = now
            self.poll(wait=0.1, at_most=at_most)

    def close(self) -> None:
        self._inbox.close()

    def _take(self, node: int, reply: Message) -> None:
        registered = plain_text(self._registered.get(node, ""))
        name = registered or f"on node {node}"
        try:
            if reply.has_error():
                error = reply.error
                with suppress(ValidationError):  # Flower's own errors are plain text.
                    told = QueryError.model_validate_json(error.reason or "")
                    name, error = registered or told.name, Error(error.code, told.text)
                reason = reason_for(error, client=name, simulated=self.simulated)
                if reason.cause == Cause.LOST:
                    self._next_question[node] = time.monotonic() + 1
                    return
                raise BadMessageError(str(reason))
            answer = unpack_header(reply.content, self._answer_type)
            name = registered or answer.name
            if answer.name != name:
                raise BadMessageError(f"it has the key of {name}, but calls itself {answer.name}")
            self._admit(node, answer)
            self.refused.pop(name, None)
        except BadMessageError as refusal:
            text = str(refusal).rstrip(".") + "."
            if self.refused.get(name) != text and not self.simulated:
                log.warning("Refused %s: %s", name, text)
            self.refused[name] = text
            self._next_question[node] = time.monotonic() + _ASK_AGAIN_SECONDS
