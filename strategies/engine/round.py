"""One round: broadcast, run each exchange, check and fold the updates, and commit the result."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message

from strategies.aggregator import Aggregator, in_dtypes_of
from strategies.algorithm import Algorithm
from strategies.engine.delivery import Deadline
from strategies.engine.evaluation import due_row
from strategies.engine.failures import DivergedError
from strategies.engine.scoring import weighted_mean
from strategies.engine.selection import Selection
from strategies.engine.state import RoundMetrics, id_order
from strategies.engine.summed_scoring import scoring_for
from strategies.parts.combiners import Mean
from strategies.parts.exchanges import Exchange
from strategies.parts.robust import clipped
from strategies.protocol.messages import EVALUATE, TrainingReport
from strategies.protocol.reasons import BadMessageError, Cause, Reason
from strategies.protocol.sums import Purpose
from strategies.protocol.uploads import UploadCodec, is_finite_where, unpack_auxiliary
from strategies.protocol.wire import Records, Reply, payload_bytes
from task.common import Tensors


class Round:
    """`start` sends the first exchange. `finish` takes its replies, and does all the rest."""

    def __init__(self, selection: Selection, algorithm: Algorithm) -> None:
        federation, number = selection.federation, selection.round
        self._federation, self._settings = federation, federation.settings
        self.state, self._clients = federation.state, federation.state.progress.clients
        # The scores of the round before ride on this one's first exchange.
        self._scoring = scoring_for(federation, due_row(federation))
        self._stamp = federation.stamp(number)
        self._selection, self.online, self.dropped = selection, selection.online, selection.dropped
        self.row = RoundMetrics(round=number, lr=self._settings.rate(number))
        self.row.selected = sorted(self._selection.chosen, key=id_order)

        first, model, memory = federation.roster.first, self.state.model, self.state.memory
        plain = (*first.buffers, *first.averaged)
        aggregator = Aggregator(algorithm, model, plain, memory, len(self._clients))
        shared = {n: t for n, t in model.items() if n not in first.private}
        self._codec = UploadCodec(
            shared,
            weights=shared if aggregator.takes_weights else first.averaged,
            halved=self._settings.halved(shared, (*first.buffers, *first.frozen)),
            takes_masks=aggregator.takes_masks,
            takes_patches=aggregator.takes_patches,
            optional=frozenset(first.frozen),
            precision=self._settings.transfer_precision,
        )
        untrained = {*first.buffers, *first.frozen}
        parameters = {name: t for name, t in shared.items() if name not in untrained}
        self._thawed: set[str] = set()
        self.state.auxiliary = self.state.auxiliary or algorithm.auxiliary.initial(parameters)
        self._aggregator, self._auxiliary = aggregator, algorithm.auxiliary
        expected = algorithm.auxiliary.expected(self.state.auxiliary)
        self._auxiliary_sums = Aggregator(algorithm, expected, expected, {}, clients=1)
        self._reports: dict[str, TrainingReport] = {}
        self._accepted: list[str] = []
        self._figures: Mean | None = None

        self._exchanges = [each for each in algorithm.exchanges if each.occurs(self.auxiliary)]
        # Without a share of its own, a straggler would leave no time for the later exchanges.
        ends = list(itertools.accumulate(exchange.duration for exchange in self._exchanges))
        self._deadlines = [federation.deadline(end / ends[-1]) for end in ends]
        self.deadline = self._deadlines[0]

    def start(self, model: ArrayRecord, config: ConfigRecord) -> list[Message]:
        self._model, self._config = model, config
        self._requests = self._address(self._exchanges[0], self.deadline)
        return list(self._requests.values())

    def finish(self, replies: Iterable[Message]) -> Tensors | None:
        federation = self._federation
        with np.errstate(all="ignore"):  # An overflow is reported as divergence.
            self._carry_out(replies)
            if self.dropped:
                federation.network.nodes()  # A SuperLink that is gone must not pass for dropout.
            self.row.dropped = {client: str(reason) for client, reason in self.dropped.items()}
            self._commit()
        self.row.epsilon = self.state.progress.epsilon
        self.state.progress.round, self.state.progress.pending = self.row.round, self.row
        return None if self.row.skipped else self.state.model

    @property
    def losses_were_simulated(self) -> bool:
        """Whether the round would have had enough clients but for simulated faults."""
        simulated = self._count(Cause.SIMULATED) + self._selection.unavailable
        return len(self._accepted) + simulated >= self._settings.min_clients

    def remaining(self) -> list[str]:
        """Return the selected clients that have not been dropped, the largest first."""
        return [client for client in self._selection.chosen if client not in self.dropped]

    def everyone(self) -> list[str]:
        """Return the connected clients that have samples, selected or not, the largest first."""
        return self._selection.largest_first(c for c in self.online if self.samples(c))

    def samples(self, client: str) -> int:
        return self._clients[client].samples

    @property
    def auxiliary(self) -> Tensors:
        return self.state.auxiliary

    @auxiliary.setter
    def auxiliary(self, tensors: Tensors) -> None:
        self.state.auxiliary = tensors

    def take_report(self, client: str, reply: Reply) -> None:
        training = reply.report.training
        if training is None:
            raise BadMessageError("the reply reports no training")
        if training.loss is None and not (
            self._settings.sums_securely or self._settings.is_private
        ):
            raise BadMessageError("it reports no training loss")
        plan = self._settings.plan(self.row.round, client)
        training.check(self._clients[client].samples, plan, self._aggregator.scalars)
        try:
            self._aggregator.check(training.scalars, plan, training.steps)
        except ValueError as error:
            raise BadMessageError(str(error)) from None
        self._reports[client] = training
        self.row.clients[client] = training.details | training.scalars
        self.row.clients[client] |= {"samples": training.samples, "steps": training.steps}
        self.row.clients[client] |= {"train_loss": training.loss, "device": reply.report.device}
        if reply.report.epsilon is not None:
            self.row.clients[client]["epsilon"] = reply.report.epsilon

    def take_update(self, client: str, reply: Reply) -> None:
        training = self._reports[client]
        tensors = self._codec.unpack(reply.content)
        auxiliary = unpack_auxiliary(reply.content, self._auxiliary_sums.model)
        limit, combine = map(self._settings.part_choice, ("clip-norm", "combine"))
        if (limit or combine != "mean") and tensors.keys() & self._codec.optional:
            raise BadMessageError("it has changed a frozen tensor, which no other update bounds")
        if limit:
            codec, buffers = self._codec, self._federation.roster.first.buffers
            origins = {name: codec.model[name] for name in codec.weights if name in codec.model}
            tensors = clipped(tensors, origins, codec.model.keys() - buffers, limit)
        self._thawed.update(name for name in tensors if name in self._codec.optional)
        samples = max(training.samples, self._selection.least_weight)
        self._aggregator.add(samples, tensors, training.scalars)
        if auxiliary:
            self._auxiliary_sums.add(samples, auxiliary, training.scalars)
        self._accepted.append(client)

    def take_figures(self, client: str, reply: Reply, like: Tensors) -> None:
        figures = unpack_auxiliary(reply.content, like)
        self._figures = self._figures or Mean()
        for name, figure in figures.items():
            self._figures.add(name, figure, self.samples(client), 1.0)

    def mean_of_figures(self, like: Tensors) -> Tensors | None:
        if (mean := self._figures) is None:
            return None
        return in_dtypes_of(like, {n: mean.result(n, 1.0, t) for n, t in like.items()})

    def _carry_out(self, replies: Iterable[Message]) -> None:
        self._receive(self._exchanges[0], replies)
        self._scoring.finish()
        for exchange, deadline in zip(self._exchanges[1:], self._deadlines[1:], strict=True):
            if not self.row.skipped:
                self._requests = self._address(exchange, deadline)
                requests = list(self._requests.values())
                self._receive(exchange, self._federation.deliver(requests, deadline))

    def _open_sum(self, exchange: Exchange) -> dict[Purpose, tuple[str, ...]]:
        """Return the secure sum that this exchange's tensors go to, if there is one."""
        return {}

    def _address(self, exchange: Exchange, deadline: Deadline) -> dict[str, Message]:
        federation, is_first = self._federation, exchange is self._exchanges[0]
        kinds = dict.fromkeys(exchange.recipients(self), exchange.message_type)
        broadcast: Records = {}
        if exchange.sends_model:
            broadcast = federation.broadcast(self._model)
            lost = [c for c, why in self.dropped.items() if why.cause == Cause.SIMULATED]
            shared = federation.without_private(broadcast)
            is_last = exchange is [each for each in self._exchanges if each.sends_model][-1]
            for client in [*kinds, *(lost if is_last else ())]:
                sent, _ = federation.roster.frozen.for_client(client, shared)
                self.row.bytes_down += payload_bytes(sent.values())
        scorers = self._scoring.wanted() & self.online.keys() if is_first else set()
        for client in self._selection.largest_first(scorers):
            kinds.setdefault(client, EVALUATE)
        common = (self.row.round, deadline, self._config, broadcast)
        orders = self._scoring.orders(self.online, self._config, self.row) if is_first else {}
        orders["sums"] = orders.get("sums", {}) | self._open_sum(exchange)
        orders |= {"exchange": exchange.name, "of_weights": self._aggregator.takes_weights}
        orders["least_weight"] = self._selection.least_weight
        request: Callable[..., Message] = partial(federation.request, **orders)
        return {c: request(self.online[c], kinds[c], *common, score=c in scorers) for c in kinds}

    def _receive(self, exchange: Exchange, replies: Iterable[Message]) -> None:
        is_first = exchange is self._exchanges[0]
        for client, answer in self._federation.answers(self._requests, replies, self._stamp):
            self.row.bytes_up += answer.counted_bytes if isinstance(answer, Reply) else 0
            if is_first:
                self._scoring.take(client, answer)
            if self._requests[client].metadata.message_type == EVALUATE:
                continue
            if isinstance(answer, Reason):
                where = "" if is_first else exchange.name
                self.dropped[client] = Reason(answer.cause, answer.detail, where)
                continue
            try:
                if self._selection.simulated_loss.get(client) == exchange.name:
                    raise BadMessageError(exchange.name, Cause.SIMULATED)
                exchange.receive(self, client, answer)
            except BadMessageError as error:
                self.dropped[client] = error.reason
        exchange.finish(self)

    def _commit(self) -> None:
        row, state, needed = self.row, self.state, self._settings.min_clients
        # One client's NaN is that client's fault, even in a round where it is alone.
        with_samples = (record for record in self._clients.values() if record.samples)
        witnesses = len(list(itertools.islice(with_samples, 2)))
        others = len(self._accepted) + self._count(Cause.INVALID)
        if not others and 0 < witnesses <= self._count(Cause.NOT_FINITE):
            raise self._diverged("every update is")
        if len(self._accepted) < needed:
            row.skipped = (
                row.skipped
                or f"{len(self._accepted)} updates were accepted, and a round needs {needed}"
            )
            return
        result = self._aggregator.finish()
        participation = len(self._accepted) / len(self._clients)
        combined = self._auxiliary_sums.finish().model
        updated = self._auxiliary.update(state.auxiliary, combined, participation)
        auxiliary = in_dtypes_of(state.auxiliary, updated)
        # Rounding, or a step of the server's own, must not move what the clients hold as frozen.
        progress = state.progress
        progress.thawed = sorted(self._thawed.union(progress.thawed))
        still = set(self._codec.optional).difference(progress.thawed)
        model = result.model | {name: state.model[name] for name in still}
        moved = {name: tensor for name, tensor in model.items() if name not in still}
        for tensors, before in ((moved, state.model), (result.memory, {}), (auxiliary, {})):
            if not all(is_finite_where(t, before.get(name)) for name, t in tensors.items()):
                raise self._diverged("the aggregate is")

        state.model, state.memory, state.auxiliary = model, result.memory, auxiliary
        state.progress.rounds_aggregated += 1
        row.server, row.aggregated = result.details, sorted(self._accepted, key=id_order)
        reports = {client: self._reports[client] for client in row.aggregated}
        for client, training in reports.items():
            record = self._clients[client]
            record.last_loss = training.loss
            if training.has_state:
                record.previous_version = record.version
                record.version = self._stamp.token
        losses = {client: training.loss for client, training in reports.items()}
        if row.train_loss is None:
            row.train_loss = weighted_mean(losses, {c: own.samples for c, own in reports.items()})

    def _count(self, cause: Cause) -> int:
        return sum(reason.cause == cause for reason in self.dropped.values())

    def _diverged(self, what: str) -> DivergedError:
        return DivergedError(
            f"Training diverged in round {self.row.round}: {what} NaN or infinite. "
            f"The learning rate is {self.row.lr:g}; try a lower lr."
        )
