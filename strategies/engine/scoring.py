"""Scores the round that is pending: on the next round's messages, or in an exchange of its own."""

import math
from collections.abc import Iterable, Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message

from strategies.engine.failures import RunError, list_reasons
from strategies.engine.federation import Federation
from strategies.engine.state import SCORES, RoundMetrics, id_order
from strategies.protocol.messages import EVALUATE, Report
from strategies.protocol.reasons import Cause, Reason
from strategies.protocol.wire import Reply
from task.common import log


class Scoring:
    """Collects the clients' scores. It wants none if they are not due in this round."""

    def __init__(self, federation: Federation, *, final: bool = False) -> None:
        self._progress = federation.state.progress
        row, every = self._progress.pending, federation.settings.eval_every
        self._is_due = row is not None and (final or (every > 0 and row.round % every == 0))
        clients = self._progress.clients.items() if self._is_due else ()
        self._missing = {c: Reason(Cause.NOT_CONNECTED) for c, own in clients if own.test_samples}
        self._reports: dict[str, Report] = {}

    def wanted(self) -> set[str]:
        return set(self._missing)

    def wants(self, client: str) -> bool:
        return client in self._missing

    def take(self, client: str, answer: Reply | Reason) -> None:
        if not self.wants(client):
            return
        if isinstance(answer, Reason):
            self._missing[client] = answer
            return
        scores = answer.report.scores
        if scores is None or scores.samples != self._progress.clients[client].test_samples:
            fault = "it did not score all of its held-out samples"
            self._missing[client] = Reason(Cause.INVALID, fault)
        else:
            self._reports[client] = answer.report
            del self._missing[client]

    def finish(self) -> RoundMetrics | None:
        """Close the pending row, with the means over the held-out samples of those who answered."""
        row, self._progress.pending = self._progress.pending, None
        if row is None or not self._is_due:
            return row
        row.evaluated = sorted(self._reports, key=id_order)
        row.not_evaluated = {client: str(reason) for client, reason in self._missing.items()}
        sizes = {client: self._progress.clients[client].test_samples for client in row.evaluated}
        for client, size in sizes.items():
            report = self._reports[client]
            details = row.clients.setdefault(client, {"device": report.device})
            details |= {"test_samples": size, **_scores_in(report)}
        for name in SCORES:
            setattr(row, name, weighted_mean({c: row.clients[c][name] for c in sizes}, sizes))
        return row


class Evaluation:
    """An exchange that only scores. After the last round it also leaves the models at clients."""

    def __init__(self, federation: Federation, trained_round: int) -> None:
        self._federation, self._final = federation, trained_round == federation.last_round
        # A personal model is built with the next round's randomness, as training would build it.
        self._round = trained_round + 1
        self._online = federation.roster.online()
        self._scoring = Scoring(federation, final=self._final)
        self._requests: dict[str, Message] = {}

    def start(self, model: ArrayRecord, config: ConfigRecord) -> list[Message]:
        federation, final = self._federation, self._final
        common = (self._round, federation.deadline(), config, federation.broadcast(model, final))
        for client, member in self._online.items():
            if final or self._scoring.wants(client):
                request = federation.request(member, EVALUATE, *common, score=True, final=final)
                self._requests[client] = request
        return list(self._requests.values())

    def finish(self, replies: Iterable[Message]) -> RoundMetrics | None:
        progress = self._federation.state.progress
        absent = dict.fromkeys(progress.clients, Reason(Cause.NOT_CONNECTED))
        for client, answer in self._federation.answers(self._requests, replies, self._round):
            self._scoring.take(client, answer)
            if isinstance(answer, Reason):
                absent[client] = answer
            else:
                del absent[client]
        if self._final:
            who = list_reasons(absent)
            if len(absent) == len(progress.clients):
                raise RunError(f"Nobody answered the last exchange: {who}")
            if absent:
                remedy = "A resume sends the models again."
                log.warning("The last scores and models lack %s %s", who, remedy)
            progress.without_final_model = list(absent)
        return self._scoring.finish()


def weighted_mean(values: Mapping[str, float | None], weights: Mapping[str, int]) -> float | None:
    if not values or None in values.values():
        return None
    total = sum((value or 0.0) * weights[key] for key, value in values.items())
    return _finite(total / sum(weights[key] for key in values))


def _scores_in(report: Report) -> dict[str, float | None]:
    assert report.scores is not None
    shared, own = report.scores.of_global, report.scores.of_personal
    accuracy, loss = (shared.accuracy, shared.loss) if shared else (None, None)
    return dict(zip(SCORES, map(_finite, (accuracy, own.accuracy, loss, own.loss)), strict=True))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
