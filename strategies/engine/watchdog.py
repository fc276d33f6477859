"""Reports dropped clients, and ends a run that is getting nowhere."""

from collections import defaultdict

from strategies.engine.failures import DivergedError, RunError
from strategies.engine.state import Progress, RoundMetrics
from strategies.settings.training import TrainingSettings
from task.common.log import log


class Watchdog:
    def __init__(self, settings: TrainingSettings) -> None:
        self._limit = settings.max_skipped_rounds
        self._skipped_in_a_row = 0
        self._warned: dict[str, str] = {}

    def check(self, row: RoundMetrics, *, simulated: bool) -> None:
        """Look at a round that has been saved. `simulated` excuses a skip."""
        real = {c: why for c, why in row.dropped.items() if not why.startswith("simulated")}
        if news := {c: why for c, why in real.items() if self._warned.get(c) != why}:
            log.warning("Round %d dropped %s", row.round, reasons(news))
        self._warned = real
        if not row.skipped:
            self._skipped_in_a_row = 0
        elif not simulated:
            self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self._limit:
            raise _stuck(
                row,
                f"{self._limit} rounds in a row were skipped. In round {row.round}, "
                f"{row.skipped}. It dropped {reasons(row.dropped)}",
            )

    def check_progress(self, progress: Progress) -> None:
        if not progress.rounds_aggregated and (last := progress.pending):
            raise _stuck(
                last, f"No round aggregated anything. The last one dropped {reasons(last.dropped)}"
            )


def _stuck(row: RoundMetrics, message: str) -> RunError:
    if any(reason.endswith("is not finite") for reason in row.dropped.values()):
        return DivergedError(
            f"{message} Training may have diverged. The learning rate is {row.lr:g}."
        )
    return RunError(message)


def reasons(dropped: dict[str, str]) -> str:
    clients = defaultdict(list)
    for client, reason in dropped.items():
        clients[reason].append(client)
    groups = [
        f"client {', '.join(ids[:5])}{' and others' * (len(ids) > 5)}: {reason.rstrip('.')}"
        for reason, ids in list(clients.items())[:5]
    ]
    return "; ".join(groups or ["nobody"]) + "."
