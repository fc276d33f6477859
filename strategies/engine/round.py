"""One round of training: choose the clients, check and fold their updates, commit the result."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from strategies.algorithm import Aggregator
from strategies.engine.failures import DivergedError
from strategies.engine.faults import Faults
from strategies.engine.federation import Answer, Federation
from strategies.engine.scoring import Scoring, weighted_mean
from strategies.engine.selection import Candidate, Selector
from strategies.engine.state import RoundMetrics, id_order
from strategies.protocol.messages import EVALUATE, TRAIN, UPLOAD, Report, Training
from strategies.protocol.uploads import UploadCodec
from strategies.protocol.wire import BadMessageError, NotFiniteError, payload_bytes
from task.common.errors import SettingsError
from task.common.seeds import derive_rng

# Without a share of its own, a straggler would leave no time for anyone's second upload.
_FIRST_EXCHANGE_SHARE = 2 / 3
_SCALAR_BYTES = 8
_MAX_DETAILS = 10_000
_MAX_STEPS_PER_SECOND = 100_000


class Round:
    def __init__(
        self,
        federation: Federation,
        number: int,
        aggregator: Aggregator[Any],
        *,
        two_uploads: bool,
        select: Selector,
        scoring: Scoring | None,
    ) -> None:
        """`scoring` collects the scores of the round before, which ride on this one's messages."""
        self._federation, self._aggregator, self._scoring = federation, aggregator, scoring
        self._settings, self._progress = federation.settings, federation.state.progress
        self._two_uploads = two_uploads
        shared = {n: t for n, t in aggregator.model.items() if n not in federation.roster.private}
        self._codec = UploadCodec(
            shared,
            of_weights=aggregator.takes_weights,
            halved=self._settings.halved(shared, aggregator.buffers),
            takes_masks=aggregator.takes_masks,
            takes_patches=aggregator.takes_patches,
        )
        self._online = federation.roster.online()
        self._end = federation.deadline()
        self.deadline = federation.deadline(_FIRST_EXCHANGE_SHARE) if two_uploads else self._end
        self.row = RoundMetrics(round=number, lr=self._settings.rate(number))
        self._requests: dict[str, Message] = {}
        self._config = ConfigRecord()
        self._reported: dict[str, Training] = {}
        self._accepted: list[str] = []
        self._rejected = self._not_finite = self._unavailable = 0
        self._lost: dict[str, str | None] = {}
        self._choose(select)

    @property
    def losses_were_simulated(self) -> bool:
        """Whether the round would have had enough clients but for simulated faults."""
        simulated = sum(lost is not None for lost in self._lost.values()) + self._unavailable
        return len(self._accepted) + simulated >= self._settings.min_clients

    def requests(self, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """Return the messages, in the order in which their replies are folded."""
        self._config, model = config, self._federation.broadcast(arrays)
        trainers = [client for client, lost in self._lost.items() if lost != "broadcast"]
        kinds = dict.fromkeys(trainers, TRAIN)
        kinds |= {
            c: EVALUATE for c in self._by_size(self._online) if c not in kinds and self._scores(c)
        }
        self._requests = {
            client: self._federation.request(
                self._online[client],
                kind,
                self.row.round,
                self.deadline,
                config,
                model,
                of_weights=self._codec.of_weights,
                score=self._scores(client),
            )
            for client, kind in kinds.items()
        }
        self.row.bytes_down = len(self._lost) * model.size
        return list(self._requests.values())

    def fold(self, replies: Iterable[Message]) -> None:
        federation, number = self._federation, self.row.round
        with np.errstate(all="ignore"):  # An overflow is reported as divergence.
            for client, answer in federation.answers(self._requests, replies, number):
                if self._scoring:
                    self._scoring.take(client, answer)
                if self._requests[client].metadata.message_type == TRAIN:
                    self._receive(client, answer, "upload")
            if self._two_uploads:
                asked = {
                    c: federation.request(self._online[c], UPLOAD, number, self._end, self._config)
                    for c in self._reported
                }
                replies = federation.exchange(list(asked.values()), self._end)
                for client, answer in federation.answers(asked, replies, number):
                    self._receive(client, answer, "second upload")
            if self.row.dropped:
                # This raises if the SuperLink is gone, which must not be recorded as dropout.
                federation.grid.get_node_ids()
            self._commit()

    def _choose(self, select: Selector) -> None:
        settings, faults, candidates = self._settings, Faults(self._settings, self.row.round), []
        for client in sorted(self._progress.clients, key=id_order):
            record = self._progress.clients[client]
            record.bad_link = faults.link_is_bad(client, record.bad_link)
            if client not in self._online:
                self.row.dropped[client] = "not connected"
            elif not record.samples:
                self.row.dropped[client] = "it has no training samples"
            elif not faults.is_available(client):
                self._unavailable += 1
            else:
                known = record.model_dump(include={"samples", "times_selected", "last_loss"})
                candidates.append(Candidate(id=client, **known))

        count = min(settings.count(len(self._progress.clients)), len(candidates))
        rng = derive_rng(settings.seed, "selection", self.row.round)
        chosen = set(map(str, select(self.row.round, candidates, count, rng) if count else ()))
        if strangers := chosen - {candidate.id for candidate in candidates}:
            raise SettingsError(f"select chose {min(strangers)}, which is not a candidate.")
        self._unavailable = min(
            self._unavailable, settings.count(len(self._progress.clients)) - count
        )
        self.row.selected = sorted(chosen, key=id_order)
        for client in self._by_size(chosen):
            record = self._progress.clients[client]
            record.times_selected += 1
            self._lost[client] = faults.first_loss(client, record.bad_link)
            if self._lost[client] == "broadcast":
                self.row.dropped[client] = "simulated loss of the broadcast"

    def _receive(self, client: str, answer: Answer | str, message: str) -> None:
        if isinstance(answer, str):
            self.row.dropped[client] = answer if message == "upload" else f"{message}: {answer}"
            self._lost[client] = None
            return
        report, content = answer
        scalars = len(report.training.scalars) if report.training else 0
        self.row.bytes_up += payload_bytes(content) + _SCALAR_BYTES * scalars
        if self._lost[client] == message:
            self.row.dropped[client] = f"simulated loss of the {message}"
            return
        try:
            if message == "upload":
                self._take_report(client, report)
            if message != "upload" or not self._two_uploads:
                self._take_tensors(client, content)
        except BadMessageError as error:
            self.row.dropped[client] = str(error)
            self._lost[client] = None
            self._rejected += 1
            self._not_finite += isinstance(error, NotFiniteError)

    def _take_report(self, client: str, report: Report) -> None:
        training, samples = report.training, self._progress.clients[client].samples
        if training is None:
            raise BadMessageError("the reply reports no training")
        if training.samples != samples:
            raise BadMessageError(f"it has {training.samples} samples, but joined with {samples}")
        if training.steps == 0:
            raise BadMessageError(f"it took no step: its {samples} samples fill no batch")
        plan = self._settings.plan(self.row.round, client)
        planned = plan.total_steps(samples)
        if planned is None and training.steps > 1 + (plan.seconds or 0) * _MAX_STEPS_PER_SECOND:
            raise BadMessageError(f"{training.steps} steps cannot fit in {plan.seconds:g} s")
        if planned is not None and training.steps != planned:
            raise BadMessageError(f"it took {training.steps} steps instead of {planned}")
        if set(training.scalars) != set(self._aggregator.scalars):
            raise BadMessageError(f"its scalars are not {list(self._aggregator.scalars)}")
        if not math.isfinite(training.loss):
            raise NotFiniteError("its training loss is not finite")
        details = np.hstack([0.0, *training.details.values()])
        if details.size > _MAX_DETAILS or not np.isfinite(details).all():
            raise BadMessageError("its details are too many, or not finite")
        try:
            self._aggregator.check(training.scalars, plan, training.steps)
        except ValueError as error:
            raise BadMessageError(str(error)) from None
        self._reported[client] = training
        self.row.clients[client] = {
            **training.details,
            **training.scalars,
            "samples": samples,
            "steps": training.steps,
            "train_loss": training.loss,
            "device": report.device,
        }

    def _take_tensors(self, client: str, content: RecordDict) -> None:
        training = self._reported[client]
        self._aggregator.add(training.samples, self._codec.unpack(content), training.scalars)
        self._accepted.append(client)

    def _commit(self) -> None:
        row, needed = self.row, self._settings.min_clients
        # One client's NaN is that client's fault, even in a round where it is alone.
        witnesses = min(2, sum(record.samples > 0 for record in self._progress.clients.values()))
        if not self._accepted and 0 < witnesses <= self._not_finite == self._rejected:
            raise self._diverged("every update is")
        if len(self._accepted) < needed:
            row.skipped = f"{len(self._accepted)} updates were accepted, and a round needs {needed}"
            return
        result = self._aggregator.finish()
        if not all(np.isfinite(t).all() for t in (*result.model.values(), *result.memory.values())):
            raise self._diverged("the aggregate is")

        state = self._federation.state
        state.model, state.memory, row.server = result.model, result.memory, result.details
        self._progress.rounds_aggregated += 1
        for client in self._accepted:
            record, training = self._progress.clients[client], self._reported[client]
            record.last_loss = training.loss
            if training.has_state:
                record.previous_version = record.version
                record.version = self._federation.stamp(row.round).token
        row.aggregated = sorted(self._accepted, key=id_order)
        row.train_loss = weighted_mean(
            {client: self._reported[client].loss for client in row.aggregated},
            {client: self._reported[client].samples for client in row.aggregated},
        )

    def _diverged(self, what: str) -> DivergedError:
        return DivergedError(
            f"Training diverged in round {self.row.round}: {what} NaN or infinite. "
            f"The learning rate is {self.row.lr:g}; try a lower lr."
        )

    def _scores(self, client: str) -> bool:
        return self._scoring is not None and self._scoring.wants(client)

    def _by_size(self, clients: Iterable[str]) -> list[str]:
        return sorted(clients, key=lambda c: (-self._progress.clients[c].samples, id_order(c)))
