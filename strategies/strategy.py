"""The Flower strategy that every algorithm extends."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from strategies.algorithm import Aggregator, ClientRule
from strategies.engine.failures import RunError
from strategies.engine.federation import Federation
from strategies.engine.round import Round
from strategies.engine.scoring import Scoring
from strategies.engine.selection import SELECTORS, Selector
from strategies.engine.state import RoundMetrics, ServerState
from strategies.engine.watchdog import Watchdog, reasons
from strategies.protocol.messages import EVALUATE
from strategies.protocol.wire import pack_model, unpack_model
from strategies.settings.training import TrainingSettings
from task.common.errors import SettingsError
from task.common.log import log

_TRAIN_METRICS = ("train_loss", "bytes_up", "bytes_down")
_EVALUATE_METRICS = ("global_accuracy", "personal_accuracy", "global_loss", "personal_loss")


class FederatedStrategy(Strategy):
    """Pairs an algorithm's client rule and aggregator with the messaging that they share.

    Args:
        select: Chooses each round's clients, in place of the `selection` setting. It maps
            (round, candidates, count, rng) to client ids.
        **settings: Any training setting of docs/settings.md, with underscores for hyphens.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[TrainingSettings]] = TrainingSettings
    rule_type: ClassVar[type[ClientRule[Any]]]
    aggregator_type: ClassVar[type[Aggregator[Any]]]
    two_uploads: ClassVar[bool] = False
    """Whether a client sends its scalars first, and its tensors in a second message."""

    _federation: Federation
    _round: Round

    def __init__(self, *, select: Selector | None = None, **settings: object) -> None:
        self.settings = self.settings_type.parse(settings)
        if select is not None and "selection" in settings:
            raise SettingsError("Give only one of select and selection.")
        self._select = select or SELECTORS[self.settings.selection]
        self._scoring: Scoring | None = None
        self._evaluations: dict[str, Message] = {}
        self._finished: list[RoundMetrics] = []
        self._final = False
        self._running = False

    @classmethod
    def reference(cls) -> str:
        """Return the name by which clients find this algorithm's side of the work."""
        shared = {"settings_type", "rule_type", "two_uploads"}
        owner = next(base for base in cls.__mro__ if shared & vars(base).keys())
        if owner.__module__.partition(".")[0] == __package__:
            return cls.name
        return f"{owner.__module__}:{owner.__qualname__}"

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run as Flower's `Strategy.start` does. `timeout` overrides `round_timeout`.

        Unlike Flower's loop, this one folds each reply as it comes, and lets a round's
        evaluation ride on the next round's messages.
        """
        if num_rounds < 1:
            raise SettingsError(f"num_rounds must be at least 1; got {num_rounds}.")
        self.summary()
        settings = self.settings
        if timeout is not None:
            settings = settings.parse(settings.flat() | {"round-timeout": timeout})
        state, result = ServerState(unpack_model(initial_arrays)), Result(initial_arrays)
        config = train_config or ConfigRecord()

        def evaluate_centrally() -> None:
            number = state.progress.round
            if evaluate_fn and (metrics := evaluate_fn(number, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[number] = metrics

        evaluate_centrally()
        federation = Federation(grid, self.reference(), settings, state, config)
        for rows in self.run(federation, num_rounds, config, evaluate_config):
            if (trained := state.progress.pending) is not None:
                result.arrays = pack_model(state.model)
                result.train_metrics_clientapp[trained.round] = _metrics(trained, _TRAIN_METRICS)
                evaluate_centrally()
            for row in rows:
                log.info("%s", row.summary(num_rounds))
                if row.evaluated:
                    result.evaluate_metrics_clientapp[row.round] = _metrics(row, _EVALUATE_METRICS)
        return result

    def run(
        self,
        federation: Federation,
        last_round: int,
        config: ConfigRecord,
        evaluate_config: ConfigRecord | None = None,
    ) -> Iterator[list[RoundMetrics]]:
        """Advance the federation's state to `last_round`, and score that round.

        Yields the newly finished rows at each point where the state can be saved.
        """
        self._federation, self._running, self._finished = federation, True, []
        state, grid, watchdog = federation.state, federation.grid, Watchdog(federation.settings)
        progress, clock = state.progress, time.monotonic()

        def charge(row: RoundMetrics | None) -> None:
            nonlocal clock
            before, clock = clock, time.monotonic()
            if row is not None:
                row.seconds += clock - before

        try:
            while (number := progress.round + 1) <= last_round:
                requests = list(self.configure_train(number, pack_model(state.model), config, grid))
                self.aggregate_train(number, federation.exchange(requests, self._round.deadline))
                del requests
                charge(progress.pending)
                yield self._take_finished()
                charge(progress.pending)
                watchdog.check(self._round.row, simulated=self._round.losses_were_simulated)
            watchdog.check_progress(progress)

            self._final, last = True, progress.pending
            model, config = pack_model(state.model), evaluate_config or config
            requests = list(self.configure_evaluate(progress.round, model, config, grid))
            self.aggregate_evaluate(
                progress.round, federation.exchange(requests, federation.deadline())
            )
            charge(last)
            yield self._take_finished()
        finally:
            self._final = self._running = False
            federation.roster.close()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        model = unpack_model(arrays)
        if server_round == 1 and not self._running:  # Someone else's loop drives the hooks.
            self._federation = Federation(
                grid, self.reference(), self.settings, ServerState(model), config
            )
        federation, state = self._federation, self._federation.state
        state.model, self._scoring = model, self._scoring_if_due()
        buffers = [name for name in federation.roster.buffers if name in model]
        self._round = Round(
            federation,
            server_round,
            self.aggregator_type(federation.settings, model, buffers, state.memory),
            two_uploads=self.two_uploads,
            select=self._select,
            scoring=self._scoring,
        )
        return self._round.requests(arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self._round.fold(replies)
        self._finish_pending()
        state, row = self._federation.state, self._round.row
        state.progress.round, state.progress.pending = server_round, row
        arrays = None if row.skipped else pack_model(state.model)
        return arrays, _metrics(row, _TRAIN_METRICS)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        federation, final = self._federation, self._final
        online = federation.roster.online()
        scoring = self._scoring = self._scoring_if_due()
        deadline, model = federation.deadline(), federation.broadcast(arrays, final=final)
        # A personal model is built with the next round's randomness, as training would build it.
        self._evaluations = {
            client: federation.request(
                member,
                EVALUATE,
                server_round + 1,
                deadline,
                config,
                model,
                score=True,
                final=final,
            )
            for client, member in online.items()
            if final or (scoring and scoring.wants(client))
        }
        return list(self._evaluations.values())

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        federation, progress = self._federation, self._federation.state.progress
        row, absent = progress.pending, dict.fromkeys(progress.clients, "not connected")
        for client, answer in federation.answers(self._evaluations, replies, server_round + 1):
            if self._scoring:
                self._scoring.take(client, answer)
            if isinstance(answer, str):
                absent[client] = answer
            else:
                del absent[client]
        if self._final:
            if len(absent) == len(progress.clients):
                raise RunError(f"Nobody answered the last exchange: {reasons(absent)}")
            if absent:
                log.warning(
                    "The last scores and models lack %s A resume sends the models again.",
                    reasons(absent),
                )
            progress.without_final_model = list(absent)
        self._evaluations = {}
        self._finish_pending()
        return _metrics(row, _EVALUATE_METRICS) if row and row.evaluated else None

    def summary(self) -> None:
        given = self.settings.model_dump(by_alias=True, exclude_defaults=True)
        listed = ", ".join(f"{name} = {value}" for name, value in given.items())
        log.info("%s with %s.", type(self).__name__, listed or "its default settings")

    def _scoring_if_due(self) -> Scoring | None:
        progress, every = self._federation.state.progress, self.settings.eval_every
        if progress.pending and (self._final or (every and progress.pending.round % every == 0)):
            return Scoring(progress.pending, progress.clients)
        return None

    def _finish_pending(self) -> None:
        progress = self._federation.state.progress
        if self._scoring:
            self._scoring.finish()
        if progress.pending and self._running:
            self._finished.append(progress.pending)
        progress.pending = self._scoring = None

    def _take_finished(self) -> list[RoundMetrics]:
        rows, self._finished = self._finished, []
        return rows


def _metrics(row: RoundMetrics, names: tuple[str, ...]) -> MetricRecord:
    values = {name: getattr(row, name) for name in names}
    if names is _TRAIN_METRICS:
        values |= {"aggregated": len(row.aggregated), "dropped": len(row.dropped), **row.server}
    return MetricRecord({name: value for name, value in values.items() if value is not None})
