"""Early stopping: remembers the round with the lowest validation loss, and its models."""

from strategies.engine.scoring import weighted_mean
from strategies.engine.state import BestRound, RoundMetrics, ServerState


class Contender:
    """The state that a round has left. Its score is known only after the next exchange."""

    def __init__(self, state: ServerState) -> None:
        self._state, self._model, self._auxiliary = state, state.model, state.auxiliary
        self._versions = {c: record.version for c, record in state.progress.clients.items()}

    def consider(self, row: RoundMetrics | None) -> None:
        """Keep this state if `row`, its score, is the best so far."""
        state, clients = self._state, self._state.progress.clients
        if row is None or row.personal_loss is None:
            return
        losses = {client: row.clients[client]["personal_loss"] for client in row.evaluated}
        best = state.progress.best
        if best:
            # A round must not win because a hard client was absent from it.
            sizes = {c: clients[c].test_samples for c in losses if c in best.losses}
            now, then = (
                weighted_mean({c: of[c] for c in sizes}, sizes) for of in (losses, best.losses)
            )
            if now is None or then is None or now >= then:
                return
        state.progress.best = BestRound(round=row.round, losses=losses)
        state.best_model, state.best_auxiliary = self._model, self._auxiliary
        for client, record in clients.items():
            record.previous_best, record.best = record.best, self._versions.get(client)


def has_run_out(state: ServerState, patience: int, eval_every: int) -> bool:
    """Tell whether the rounds that are scored so far show no gain for `patience` of them."""
    progress = state.progress
    last_scored = (progress.round - 1) // eval_every * eval_every
    return progress.best is not None and last_scored - progress.best.round >= patience
