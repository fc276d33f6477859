"""The exchanges that only score. The last one also leaves the models at the clients."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message

from strategies.engine.failures import RunError, list_reasons
from strategies.engine.federation import Federation
from strategies.engine.state import Outcome, RoundMetrics
from strategies.engine.summed_scoring import scoring_for
from strategies.protocol import wire
from strategies.protocol.messages import EVALUATE
from strategies.protocol.reasons import Cause, Reason
from task.common import log


def due_row(federation: Federation, *, is_last: bool = False) -> RoundMetrics | None:
    """Return the pending row, if its round is one that is scored."""
    row, every = federation.state.progress.pending, federation.settings.eval_every
    return row if row and (is_last or (every > 0 and row.round % every == 0)) else None


class Evaluation:
    """Scores the round that is pending."""

    def __init__(self, federation: Federation, trained_round: int) -> None:
        progress = federation.state.progress
        is_last = trained_round == federation.last_round or progress.stopped_early
        self._federation, self._final = federation, is_last and not federation.settings.patience
        # A personal model is built with the next round's randomness, as training would build it.
        self._round = trained_round + 1
        self._row = due_row(federation, is_last=is_last)
        self._scoring = scoring_for(federation, self._row)
        self._requests: dict[str, Message] = {}

    def start(self, model: ArrayRecord, config: ConfigRecord) -> list[Message]:
        federation, final = self._federation, self._final
        online = federation.roster.online()
        common = (EVALUATE, self._round, federation.deadline(), config, self._broadcast(model))
        shared = {"score": True, "final": final} | self._scoring.orders(online, config, None)
        for client, member in online.items():
            if final or self._scoring.wants(client):
                orders: dict[str, Any] = shared | self._orders(client)
                self._requests[client] = federation.request(member, *common, **orders)
        return list(self._requests.values())

    def finish(self, replies: Iterable[Message]) -> RoundMetrics | None:
        progress = self._federation.state.progress
        absent = dict.fromkeys(progress.clients, Reason(Cause.NOT_CONNECTED))
        stamp = self._federation.stamp(self._round)
        for client, answer in self._federation.answers(self._requests, replies, stamp):
            self._scoring.take(client, answer)
            if isinstance(answer, Reason):
                absent[client] = answer
            else:
                del absent[client]
                if self._row:  # The keys of summed scores.
                    self._row.bytes_up += answer.counted_bytes
        if self._final:
            who = list_reasons(absent)
            if len(absent) == len(progress.clients):
                raise RunError(f"Nobody answered the last exchange: {who}")
            if absent:
                remedy = "A resume sends the models again."
                log.warning("The last scores and models lack %s %s", who, remedy)
            progress.without_final_model = list(absent)
        self._scoring.finish()
        if self._final and self._row:
            progress.outcome = self._outcome()
        row, progress.pending = progress.pending, None
        if row:
            row.epsilon = progress.epsilon  # A personal model's last fit is charged too.
        return row

    def _broadcast(self, model: ArrayRecord) -> wire.Records:
        return self._federation.broadcast(model, exact=self._final)

    def _orders(self, client: str) -> dict[str, object]:
        return {}

    def _outcome(self) -> Outcome:
        progress = self._federation.state.progress
        return Outcome(
            last_round=progress.round,
            stopped_early=progress.stopped_early,
            plots=self._scoring.plots(),
            baseline=self._scoring.baseline(),
        )


class KeptRound(Evaluation):
    """With patience: scores the best round on the test samples, once, and leaves its models."""

    def __init__(self, federation: Federation) -> None:
        state = federation.state
        super().__init__(federation, state.kept_round)
        self._final = True
        self._row = RoundMetrics(
            round=state.kept_round, lr=federation.settings.rate(state.kept_round)
        )
        self._scoring = scoring_for(federation, self._row, on_test=True)

    def _broadcast(self, model: ArrayRecord) -> wire.Records:
        records, auxiliary = super()._broadcast(model), self._federation.state.best_auxiliary
        return records | ({wire.AUXILIARY: wire.pack_model(auxiliary)} if auxiliary else {})

    def _orders(self, client: str) -> dict[str, object]:
        progress = self._federation.state.progress
        best = {"version": progress.clients[client].best} if progress.best else {}
        return {"on_test": True, **best}

    def _outcome(self) -> Outcome:
        outcome = super()._outcome().model_copy(update={"kept": self._row})
        # A resume repeats this exchange for a site that missed it. The others then refuse to sum
        # again, since the difference would be that site's, and the earlier sum stands.
        earlier, row = self._federation.state.progress.outcome, self._row
        if row and not row.personal_metrics and earlier and earlier.kept:
            is_same = earlier.kept.round == row.round and earlier.kept.personal_metrics
            return outcome.model_copy(update=_scores_of(earlier)) if is_same else outcome
        return outcome


def _scores_of(outcome: Outcome) -> dict[str, object]:
    return {"kept": outcome.kept, "plots": outcome.plots, "baseline": outcome.baseline}
