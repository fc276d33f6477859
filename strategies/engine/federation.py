"""The server's connection to its clients during one attempt at a run."""

import gc
import math
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from strategies.engine.broadcast import Broadcast
from strategies.engine.exchange import Window, exchange
from strategies.engine.failures import RunError, reason_for
from strategies.engine.roster import Member, Roster
from strategies.engine.state import ServerState
from strategies.protocol.messages import Instruction, Report, Stamp
from strategies.protocol.wire import (
    CONFIG,
    HEADER,
    MASKS,
    MODEL,
    ROWS,
    VALUES,
    BadMessageError,
    pack_header,
    unpack_header,
)
from strategies.settings.training import SITE_ROUND_TIMEOUT, TrainingSettings

# A timeout cancels nothing in Flower, so messages expire shortly after their deadline.
_CLOCK_SLACK_SECONDS = 10.0
_FOREVER_SECONDS = 365 * 24 * 3600.0
# Messages are in reference cycles, and the collector counts objects, however large they are.
_MOST_GARBAGE_BYTES = 80 << 20

Answer = tuple[Report, RecordDict]


class Federation:
    def __init__(
        self,
        grid: Grid,
        algorithm: str,
        settings: TrainingSettings,
        state: ServerState,
        config: ConfigRecord,
        *,
        attempt: int = 1,
        simulated: bool = False,
        workers: int | None = None,
    ) -> None:
        """Join the clients. Unless it is known already, they say whether they are `simulated`."""
        self.grid, self.settings, self.state = grid, settings, state
        self._algorithm, self._attempt, self._nonce = algorithm, attempt, secrets.token_hex(4)
        self._flat_settings = settings.flat()
        self._uncollected = 0
        self._workers = workers or os.cpu_count() or 1
        if faulty := [name for name, t in state.model.items() if not np.isfinite(t).all()]:
            raise RunError(
                f"The model's {faulty[0]} is not finite before any training. If it is a constant, "
                "such as an attention mask, register it with persistent=False."
            )
        joining = self._instruction(0).model_copy(update={"seconds": settings.join_timeout})
        question = RecordDict({HEADER: pack_header(joining), CONFIG: config})
        self.roster = Roster(grid, question, settings, state, simulated=simulated)
        try:
            self.roster.assemble()
        except BaseException:
            self.roster.close()
            raise

    def stamp(self, round: int) -> Stamp:
        run = self.state.progress.run
        return Stamp(run=run, attempt=self._attempt, nonce=self._nonce, round=round)

    def deadline(self, share: float = 1.0) -> float:
        """Return the time, on the monotonic clock, when `share` of a round's time is up."""
        seconds = self.settings.round_timeout
        if seconds is None:
            seconds = 0.0 if self.roster.simulated else SITE_ROUND_TIMEOUT
        return time.monotonic() + seconds * share if seconds else math.inf

    def broadcast(self, model: ArrayRecord, *, final: bool = False) -> Broadcast:
        """The `final` model is the one that sites export, so it goes whole and exact."""
        if final:
            return Broadcast(model, (), ())
        halved = self.settings.halved(model.keys(), self.roster.buffers)
        return Broadcast(model, self.roster.private, halved)

    def request(
        self,
        member: Member,
        message_type: str,
        round: int,
        deadline: float,
        config: ConfigRecord,
        model: Broadcast | None = None,
        *,
        of_weights: bool = False,
        score: bool = False,
        final: bool = False,
    ) -> Message:
        record = self.state.progress.clients[member.profile.client]
        seconds = max(deadline - time.monotonic(), 0.01)
        instruction = self._instruction(round).model_copy(
            update={
                "seconds": seconds if math.isfinite(seconds) else None,
                "version": record.version,
                "keep": tuple(v for v in (record.version, record.previous_version) if v),
                "of_weights": of_weights,
                "score": score,
                "final": final,
            }
        )
        content = RecordDict({HEADER: pack_header(instruction), CONFIG: config})
        if model is not None:
            content[MODEL] = model.to(record)
        ttl = min(seconds + _CLOCK_SLACK_SECONDS, _FOREVER_SECONDS)
        return Message(content, member.node, message_type, ttl=ttl, group_id=str(round))

    def exchange(self, requests: Sequence[Message], deadline: float) -> Iterator[Message]:
        model_bytes = sum(tensor.nbytes for tensor in self.state.model.values())
        window = Window(self._workers, model_bytes) if self.roster.simulated else None
        for reply in exchange(self.grid, requests, deadline, window):
            self._uncollected += model_bytes
            if self._uncollected > _MOST_GARBAGE_BYTES:
                gc.collect()
                self._uncollected = 0
            yield reply

    def answers(
        self, requests: Mapping[str, Message], replies: Iterable[Message], round: int
    ) -> Iterator[tuple[str, Answer | str]]:
        """Yield each client with its answer or the reason that it has none, in request order.

        A list of replies may be in any order. An iterator must be in order, and is not buffered.
        """
        if isinstance(replies, Iterator):
            stream = replies
        else:
            by_request = {reply.metadata.reply_to_message_id: reply for reply in replies}
            ids = (request.metadata.message_id for request in requests.values())
            stream = (by_request[key] for key in ids if key in by_request)
        reply = None
        for client, request in requests.items():
            reply = reply or next(stream, None)
            if reply and reply.metadata.reply_to_message_id == request.metadata.message_id:
                yield client, self._open(reply, client, round)
                reply = None
            else:
                yield client, "no reply before the deadline"

    def _open(self, reply: Message, client: str, round: int) -> Answer | str:
        if reply.has_error():
            return reason_for(reply.error, client=client, simulated=self.roster.simulated)
        try:
            report = unpack_header(reply.content, Report)
        except BadMessageError as error:
            return str(error)
        if report.stamp != self.stamp(round):
            return f"the reply is not for this round: it is stamped {report.stamp.token}"
        if report.client != client:
            return f"the reply is from client {report.client}"
        if not set(reply.content.array_records) <= {VALUES, MASKS, ROWS}:
            return "the reply holds tensors that were not asked for"
        return report, reply.content

    def _instruction(self, round: int) -> Instruction:
        return Instruction(
            stamp=self.stamp(round), algorithm=self._algorithm, settings=self._flat_settings
        )
