"""What an error reply means, and what ends a run."""

from collections import defaultdict
from collections.abc import Mapping

from flwr.app import Error

from strategies.engine.state import Progress, RoundMetrics
from strategies.protocol.messages import Failure, plain_text
from strategies.protocol.reasons import Cause, Reason
from task.common import NovalayerError, log

# Flower's error codes.
_UNKNOWN, REPLY_LOST = 0, 4
_LOSSES = {
    3: "the message was lost or expired",
    REPLY_LOST: "the reply was lost or expired",
    5: "the node went offline",
}


class RunError(NovalayerError):
    """The run cannot go on."""


class UnresumableError(RunError):
    """The same settings and code would fail in the same way again."""


class DivergedError(UnresumableError):
    pass


class WorkerLostError(RunError):
    """A Ray worker died. Flower logs the details and never replaces it, so only a restart helps."""


def reason_for(error: Error, *, client: str, simulated: bool) -> Reason:
    """Say why a client has no answer.

    In simulation, a failure of the machinery raises: it must not pass for dropout.
    """
    if error.code in _LOSSES:
        return Reason(Cause.LOST, _LOSSES[error.code])
    text = plain_text(error.reason or "") or f"error {error.code}"
    if not simulated or error.code in (Failure.REFUSED, Failure.RAISED):
        return Reason(Cause.RAISED if error.code == Failure.RAISED else Cause.FAILED, text)
    if error.code == _UNKNOWN:
        raise WorkerLostError("A Ray worker died, or could not load the code.")
    raise RunError(f"Client {client} could not run: {text}")


class Watchdog:
    """Reports dropped clients, and ends a run that is getting nowhere."""

    def __init__(self, max_skipped_rounds: int, simulated: bool = False) -> None:
        self._simulated = simulated
        self._limit, self._skipped_in_a_row = max_skipped_rounds, 0
        self._last: dict[str, Reason] = {}

    def check(self, row: RoundMetrics, dropped: Mapping[str, Reason], *, excused: bool) -> None:
        """Look at a round that has been saved. A skip that is `excused` does not count."""
        real = {client: why for client, why in dropped.items() if why.cause != Cause.SIMULATED}
        news = {client: why for client, why in real.items() if self._last.get(client) != why}
        if news:
            log.warning("Round %d dropped %s", row.round, list_reasons(news))
        self._last = real
        if not row.skipped:
            self._skipped_in_a_row = 0
        elif not excused:
            self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self._limit:
            skips = f"{self._limit} rounds in a row were skipped."
            raise self._stuck(row, f"{skips} In round {row.round}, {row.skipped}. It")

    def check_progress(self, progress: Progress) -> None:
        if progress.pending and not progress.rounds_aggregated:
            raise self._stuck(progress.pending, "No round aggregated anything. The last one")

    def _stuck(self, row: RoundMetrics, opening: str) -> RunError:
        message = f"{opening} dropped {list_reasons(row.dropped)}"
        if any(why.cause == Cause.NOT_FINITE for why in self._last.values()):
            hint = f"Training may have diverged. The learning rate is {row.lr:g}."
            return DivergedError(f"{message} {hint}")
        # A site can be mended, but a simulation's code and data are fixed within a run.
        is_code = self._last and all(why.cause == Cause.RAISED for why in self._last.values())
        return UnresumableError(message) if self._simulated and is_code else RunError(message)


def list_reasons(dropped: Mapping[str, Reason | str]) -> str:
    clients = defaultdict(list)
    for client, reason in dropped.items():
        clients[str(reason)].append(client)
    groups = [
        f"client {', '.join(ids[:5])}{' and others' * (len(ids) > 5)}: {reason.rstrip('.')}"
        for reason, ids in list(clients.items())[:5]
    ]
    return "; ".join(groups or ["nobody"]) + "."
