"""The one federated operation: broadcast, run a step at each client, and reduce the results.

    result = federation.aggregate(step, broadcast, clients, reducer)

Every program is made of such calls. A round trip to real sites is slow, so a `RoundTrip` can also
carry several aggregations in one message to each client.
"""

import gc
import math
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from strategies.protocol import messages, steps, wire
from strategies.protocol.batches import PARTIAL_SUM, POSITION, Summand
from strategies.protocol.header import Stamp
from strategies.protocol.messages import ClientInfo, Instruction, Report
from strategies.protocol.reasons import BadMessageError, Cause, Reason
from strategies.protocol.steps import Step
from strategies.protocol.sums import Invitations
from strategies.protocol.wire import Records, Reply
from strategies.runtime.backlog import reply_bytes
from strategies.runtime.batching import (
    deliver_batches,
    in_batches,
    members_of,
    ticket_for,
    with_ticket,
)
from strategies.runtime.delivery import Deadline, deliver
from strategies.runtime.failures import UnresumableError
from strategies.runtime.flower_keywords import NO_KEYWORDS
from strategies.runtime.network import Network
from strategies.runtime.peers import Peers, Sites, Workers
from strategies.runtime.roles import ClientRoles
from strategies.runtime.roster import JoinedClient, Roster
from strategies.runtime.round_metrics import RoundMetrics
from strategies.runtime.state import Journal, ServerState
from task.common import Tensors
from task.common.names import id_order
from task.config.training_settings import TrainingSettings
from task.training.dp.accountant import has_fallen

ResultT = TypeVar("ResultT")

# A timeout cancels nothing in Flower, so messages expire shortly after their deadline.
_CLOCK_SLACK_SECONDS = 10.0
_FOREVER_SECONDS = 365 * 24 * 3600.0
# Messages are in reference cycles, and the collector counts objects, however large they are.
_MOST_GARBAGE_BYTES = 80 << 20
_PASSES_PER_STEP = 4  # A training step costs about as much as so many passes that only read.


class Payload(NamedTuple):
    """What one client is sent: records of arrays, and fields of its `Instruction`."""

    records: Records
    fields: Mapping[str, object]


class Broadcast:
    """What the clients of a step are sent. This base class sends the same arrays to all."""

    def __init__(self, arrays: Tensors | None = None) -> None:
        self._records = {wire.MODEL: wire.pack_model(arrays)} if arrays else {}

    def for_client(self, client: str) -> Payload:
        """Return what this client is sent."""
        return Payload(self._records, {})

    def counted_bytes(self, client: str) -> int:
        """Return this client's share of the round's `bytes_down`."""
        return wire.payload_bytes(self._records.values())

    def acknowledge(self, client: str) -> None:
        """Note that the client has received its payload, since it has answered."""


class ReplyReducer(ABC, Generic[ResultT]):
    """Turns the clients' replies to one step into one result.

    It gets the replies one at a time and in a fixed order, so that the result does not depend on
    which client was faster, and the server need not hold them all.
    """

    lost: dict[str, Reason]
    """The clients that have no part in the result, each with the reason."""
    is_used = False

    def for_run(self, settings: TrainingSettings) -> "ReplyReducer[ResultT]":
        """Return the reducer that does this one's job in a run with these settings."""
        return self

    def open(self, federation: "Federation", clients: Sequence[str]) -> Invitations:
        """Prepare for the replies, and return the secure sum that the clients are invited to."""
        return {}

    def summand(self, client: str) -> Summand | None:
        """Return how a simulation's worker may add this client's arrays to others', if it may."""
        return None

    @abstractmethod
    def take(self, client: str, reply: Reply) -> None:
        """Take one reply, or raise `BadMessageError` to leave its client out."""

    @abstractmethod
    def finish(self) -> ResultT:
        """Return the result, once every client has replied or is lost."""


class Receipts(ReplyReducer[dict[str, Reason]]):
    """Reduces a step that returns nothing. The result is the clients that have not done it."""

    def __init__(self) -> None:
        self.lost = {}

    def take(self, client: str, reply: Reply) -> None:
        pass

    def finish(self) -> dict[str, Reason]:
        return self.lost


@dataclass(frozen=True)
class Aggregation:
    """One step, the clients that run it, and the reducer of their replies."""

    step: Step
    clients: Sequence[str]
    reducer: ReplyReducer[Any]
    simulated_losses: Mapping[str, Reason] = field(default_factory=dict)
    """The clients whose replies are treated as lost on the way."""

    def summand(self, client: str) -> Summand | None:
        """Return the reducer's summand, unless the client's reply is going to be left out."""
        summand = self.reducer.summand(client)
        return None if summand is None or client in self.simulated_losses else summand

    def take(self, client: str, answer: Reply | Reason) -> None:
        """Give the reducer a client's reply, or the reason why there is none."""
        lost = self.reducer.lost
        if client in lost:
            return
        if isinstance(answer, Reason):
            lost[client] = answer
        elif client in self.simulated_losses:
            lost[client] = self.simulated_losses[client]
        else:
            try:
                self.reducer.take(client, answer)
            except BadMessageError as error:
                lost[client] = error.reason


class Federation:
    """The server's connection to its clients. A program's `step` works through it.

    Attributes:
        round: The number of the current round, from 1.
        traffic: The bytes that each client has been sent and has sent in this round, for the clock.
    """

    roster: Roster
    keywords = NO_KEYWORDS
    """Flower's own keywords, where a strategy was given any."""
    last_round: int | None = None
    """The round after which the run ends, while `run_rounds` drives it. Flower's loop has none."""
    program_steps: Sequence[Callable[..., Tensors]] = ()
    """The functions that the clients know, each by its name."""
    journal: Journal | None = None
    """Given where the run can be resumed."""
    shows_updates = True
    """Whether a hook of the user's may look at each update, so that no worker may add them up."""
    adapts_without_state = True
    """Whether a client that has no stored state may still make a model of its own."""

    def __init__(
        self,
        network: Network,
        settings: TrainingSettings,
        state: ServerState,
        config: ConfigRecord,
        attempt: int = 1,
    ) -> None:
        self.network, self.settings, self.state, self.config = network, settings, state, config
        self.roles = ClientRoles(settings, state.progress)
        state.progress.allows_partial_sums |= bool(network.hosted) and not state.progress.round
        nonce = secrets.token_hex(4)
        self._first_stamp = Stamp(run=state.progress.run, attempt=attempt, nonce=nonce, round=0)
        self._uncollected_bytes = self._largest_reply = 0
        self._instructions, self._tickets = wire.HeaderPacker(), wire.HeaderPacker()
        self.begin_round(0)

    @property
    def clients(self) -> list[str]:
        """The ids of the clients that have joined, have training samples, and are not held out."""
        records, holdout = self.state.progress.clients, self.roles.holdout
        return sorted((c for c in records if records[c].samples and c not in holdout), key=id_order)

    @property
    def is_driven_by_runner(self) -> bool:
        """Whether `run_rounds` begins and ends the rounds, and not a loop of Flower's."""
        return self.last_round is not None

    def keepers(self) -> list[str]:
        """Return the clients that have something to store or to delete when the run ends."""
        progress, records = self.state.progress, self.state.progress.clients
        progress.keepers = None
        if not self.network.hosted or self.adapts_without_state or self.settings.sums_securely:
            return list(records)
        # Where clients have states, one whose upload was lost has a file that nothing names.
        has_states = any(record.version for record in records.values())
        progress.keepers = [
            client
            for client, record in records.items()
            if (has_states and record.times_selected) or client in self.roles.holdout
        ]
        return progress.keepers

    def samples(self, client: str) -> int:
        """Return the number of a client's training samples."""
        return self.state.progress.clients[client].samples

    def aggregate(
        self,
        step: Step | Callable[..., Tensors],
        broadcast: Broadcast | Tensors,
        clients: Iterable[str],
        reducer: ReplyReducer[ResultT],
    ) -> ResultT:
        """Send `broadcast` to the `clients`, have each run `step`, and reduce their results.

        Args:
            step: One of the functions in the program's `steps`.
            broadcast: The named arrays that the step is given.
            clients: The ids of those who run it, such as `federation.clients`.
            reducer: A new reducer, such as `Sum()`.
        """
        if not isinstance(reducer, ReplyReducer) or reducer.is_used:
            raise UnresumableError("Each call of aggregate needs a new reducer, such as Sum().")
        reducer.is_used = True
        step = step if isinstance(step, Step) else self._named(step)
        broadcast = broadcast if isinstance(broadcast, Broadcast) else Broadcast(broadcast)
        reducer = reducer.for_run(self.settings)
        RoundTrip(self, [Aggregation(step, list(clients), reducer)], broadcast).complete()
        return reducer.finish()

    def _named(self, function: Callable[..., Tensors]) -> Step:
        """Return the step of a function. Only its name travels, so that must mean this one."""
        name = getattr(function, "__name__", repr(function))
        if {listed for listed in self.program_steps if listed.__name__ == name} != {function}:
            raise UnresumableError(
                f"The step {name} must be in the program's steps, and the only one of that name."
            )
        return Step(name)

    def stop(self) -> None:
        """End the run after the current round, as when it has converged."""
        self.state.progress.stopped_early = True

    def join(
        self, algorithm: str, check: Callable[[ClientInfo], None], peers: Peers | None = None
    ) -> None:
        """Wait for the clients. Without `peers`, the first one says whether it is simulated.

        Args:
            algorithm: The name by which the clients find their steps.
            check: Raises `BadMessageError` to refuse a client.
        """
        self._instruction = self._first_instruction(algorithm)
        header = wire.pack_header(self._instruction)
        question = RecordDict({wire.HEADER: header, wire.CONFIG: self.config})
        progress, keywords = self.state.progress, self.keywords
        self.roster = Roster(
            self.network, question, self.settings, progress, check, peers or Sites(), keywords
        )
        try:
            self.roster.assemble()
        except BaseException:
            self.roster.close()
            raise
        if self.network.relay:  # The process is the run's own, and may just have imported torch.
            gc.collect()
            gc.freeze()

    def _first_instruction(self, algorithm: str) -> Instruction:
        return Instruction(
            stamp=self._first_stamp,
            algorithm=algorithm,
            settings=self.settings.flat(),
            steps=(steps.JOIN.name,),
            seconds=self.settings.join_timeout,
        )

    def begin_round(self, round: int, row: RoundMetrics | None = None) -> None:
        """Stamp the coming messages with `round`, and count their bytes in `row` or a new one."""
        self.round, self.row = round, row or RoundMetrics(round=round)
        self.stamp = self._first_stamp.model_copy(update={"round": round})
        self.network.board.round = min(round, self.last_round or round)  # Its scoring counts too.
        self.secure_sums_opened = 0
        self.traffic: Counter[str] = Counter()
        self._online: dict[str, JoinedClient] | None = None

    def end_round(self) -> None:
        """Count the current round as done. Its row stays pending until the next has scored it."""
        self.state.progress.round, self.state.progress.pending = self.round, self.row

    def online(self, required: Collection[str] = ()) -> Mapping[str, JoinedClient]:
        """Return this round's connected clients. It waits for any of `required` that is not."""
        if self._online is None or any(client not in self._online for client in required):
            self._online = self.roster.online(required)
        return self._online

    def deadline(self, share: float = 1.0) -> Deadline:
        """Return the deadline that gives the clients `share` of a round's time from now."""
        is_simulated = self.settings.client_speeds  # `round-timeout` then reads that clock.
        return self.roster.peers.deadline(0 if is_simulated else self.settings.round_timeout, share)

    def request(
        self,
        client: str,
        asked: Sequence[Step],
        payload: Payload,
        deadline: Deadline,
        summand: Summand | None = None,
    ) -> Message:
        """Return the message that asks one client for these steps."""
        progress, joined = self.state.progress, self.online()[client]
        record, seconds = progress.clients[client], deadline.seconds_to_work()
        fields = {
            "stamp": self.stamp,
            "steps": tuple(step.name for step in asked),
            "seconds": seconds if math.isfinite(seconds) else None,
            "version": record.version,
            "keep": record.versions_in_use,
            "epsilon": record.epsilon or 0.0,
            "fewest_sites": self.roster.fewest_sites,
            "planned_rounds": progress.planned_rounds,
            **payload.fields,
        }
        instruction = self._instruction.model_copy(update=fields)
        kind, content = self.compose(client, asked, instruction, payload.records)
        lifetime = math.inf if deadline.is_for_each else seconds + _CLOCK_SLACK_SECONDS
        ttl = min(lifetime, _FOREVER_SECONDS)
        message = Message(content, joined.node, kind, ttl=ttl, group_id=str(self.round))
        if joined.position is None:
            return message
        content[POSITION] = MetricRecord({POSITION: joined.position})
        ticket = ticket_for(self._work(client, kind), self._model_bytes, summand)
        return with_ticket(message, self._tickets.pack(ticket))

    def _work(self, client: str, message_type: str) -> float:
        """Estimate a request's work, as a number of samples in training steps."""
        samples = self.samples(client)
        if message_type != messages.TRAIN:
            return 0 if message_type == messages.UPLOAD else samples / _PASSES_PER_STEP
        plan = self.settings.plan(self.round, client)
        planned = plan.total_steps(samples)
        return math.inf if planned is None else planned * min(plan.batch_size, samples)

    @property
    def _model_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.model.values())

    def compose(
        self, client: str, asked: Sequence[Step], instruction: Instruction, records: Records
    ) -> tuple[str, RecordDict]:
        """Return the Flower message type and the content of a request."""
        header = self._instructions.pack(instruction)
        content = RecordDict({wire.HEADER: header, wire.CONFIG: self.config, **records})
        return steps.message_type_of(asked), content

    def deliver(self, requests: Sequence[Message], deadline: Deadline) -> Iterator[Message]:
        """Send `requests`, and yield the replies that meet the deadline in the requests' order."""
        peers = self.roster.peers
        if not (self.network.hosted and isinstance(peers, Workers)):
            return self._deliver(requests, deadline)
        batches = in_batches(requests, peers.count, self._model_bytes)
        seconds = deadline.seconds * max((len(members_of(b)) for b in batches), default=1)
        patient = replace(deadline, seconds=seconds)  # Each client of a batch has its own time.
        return deliver_batches(batches, partial(self._deliver, deadline=patient))

    def _deliver(self, requests: Sequence[Message], deadline: Deadline) -> Iterator[Message]:
        model_bytes = self._model_bytes
        expected = max(model_bytes, self._largest_reply)
        window = self.roster.peers.window(expected)
        for reply in deliver(self.network, requests, deadline, window, expected):
            size = reply_bytes(reply)
            self._largest_reply = max(self._largest_reply, size)
            self._uncollected_bytes += max(model_bytes, size)
            if self._uncollected_bytes > _MOST_GARBAGE_BYTES:
                gc.collect()
                self._uncollected_bytes = 0
            yield reply

    def open_reply(self, client: str, reply: Message, stamp: Stamp | None = None) -> Reply | Reason:
        """Check what every reply must satisfy. Its `stamp` is by default the current round's."""
        if reply.has_error():
            return self.roster.peers.reason_for(reply.error, client)
        try:
            report = wire.unpack_header(reply.content, Report)
        except BadMessageError as error:
            return Reason(Cause.DAMAGED, str(error))
        allowed = wire.UPLOADED | ({wire.SUMMED, PARTIAL_SUM} if self.network.hosted else set())
        sent = wire.arrays_in(reply.content).keys() | reply.content.keys() & {wire.SUMMED}
        if report.stamp != (stamp or self.stamp):
            fault = f"is not for this round: it is stamped {report.stamp.token}"
        elif report.client != client:
            fault = f"is from client {report.client}"
        elif not sent <= allowed:
            fault = "holds tensors that were not asked for"
        else:
            fault = self._record_epsilon(client, report)
        return (
            Reason(Cause.DAMAGED, f"the reply {fault}") if fault else Reply(report, reply.content)
        )

    def _record_epsilon(self, client: str, report: Report) -> str:
        """With DP, record the ε that the client has spent, or say what is wrong with it."""
        if not self.settings.uses_dp:
            return ""
        if report.epsilon is None:
            return "gives no ε for its training" if report.training else ""
        record = self.state.progress.clients[client]
        spent = record.epsilon or 0.0
        if has_fallen(report.epsilon, spent):
            return f"says that its ε has fallen from {spent:.3g} to {report.epsilon:.3g}"
        record.epsilon = max(report.epsilon, spent)
        return ""


class RoundTrip:
    """One message to each client and its reply, for one or more aggregations.

    `complete` does it all. Flower's hooks take it in halves: `requests`, and then `receive`.

    Args:
        deadline: The default gives the clients all of `round-timeout`.
        label: Names this round trip in the reasons for a drop, unless it is the round's first.
    """

    def __init__(
        self,
        federation: Federation,
        aggregations: Sequence[Aggregation],
        broadcast: Broadcast,
        deadline: Deadline | None = None,
        label: str = "",
    ) -> None:
        self._federation, self._broadcast, self._label = federation, broadcast, label
        self._stamp = federation.stamp
        self._asked: dict[str, list[Aggregation]] = {}
        sums: Invitations = {}
        for aggregation in aggregations:
            sums |= aggregation.reducer.open(federation, aggregation.clients)
            for client in aggregation.clients:
                self._asked.setdefault(client, []).append(aggregation)

        online = federation.online()
        self.deadline = deadline or federation.deadline()
        self._requests: dict[str, Message] = {}
        for client, asked in self._asked.items():
            if client not in online:
                self._pass_on(client, Reason(Cause.NOT_CONNECTED))
                continue
            records, fields = broadcast.for_client(client)
            payload = Payload(records, {"sums": sums, **fields})
            summand = next(filter(None, (each.summand(client) for each in asked)), None)
            self._requests[client] = federation.request(
                client, [each.step for each in asked], payload, self.deadline, summand
            )
            size = broadcast.counted_bytes(client)
            federation.row.bytes_down += size
            federation.traffic[client] += size

    @property
    def requests(self) -> list[Message]:
        """The messages to send, in the order in which their replies are taken."""
        return list(self._requests.values())

    def complete(self) -> None:
        """Send the requests, and give each reply to its reducers as it comes."""
        self.receive(self._federation.deliver(self.requests, self.deadline))

    def receive(self, replies: Iterable[Message]) -> None:
        """Give the `replies` to their reducers. A client without one has missed the deadline.

        A list may be in any order. An iterator must be in the requests' order, and is not buffered.
        """
        if not isinstance(replies, Iterator):
            by_request = {reply.metadata.reply_to_message_id: reply for reply in replies}
            ids = [request.metadata.message_id for request in self._requests.values()]
            replies = (by_request[key] for key in ids if key in by_request)
        reply = None
        for client, request in self._requests.items():
            reply = reply or next(replies, None)
            if reply and reply.metadata.reply_to_message_id == request.metadata.message_id:
                self._pass_on(client, self._federation.open_reply(client, reply, self._stamp))
                reply = None
            else:
                self._pass_on(client, Reason(Cause.LATE))
        self._requests = {}  # They hold a copy of the broadcast.

    def _pass_on(self, client: str, answer: Reply | Reason) -> None:
        if isinstance(answer, Reply):
            size = answer.counted_bytes
            self._federation.row.bytes_up += size
            self._federation.traffic[client] += size - answer.scoring_bytes
            self._broadcast.acknowledge(client)
        else:
            answer = replace(answer, exchange=self._label)
        for aggregation in self._asked[client]:
            aggregation.take(client, answer)
