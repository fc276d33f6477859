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
        scored, best = _scored(row), state.progress.best
        sizes = {client: record.test_samples for client, record in clients.items()}
        if best and not _is_better(scored, best, sizes):
            return
        state.progress.best = scored
        state.best_model, state.best_auxiliary = self._model, self._auxiliary
        for client, record in clients.items():
            record.previous_best, record.best = record.best, self._versions.get(client)


def _scored(row: RoundMetrics) -> BestRound:
    """Return the round's loss at every client, whether it has trained or not."""
    loss, clients, untrained = row.personal_loss, row.evaluated, row.untrained
    if untrained and untrained.loss is None:
        clients = [client for client in clients if client not in untrained.clients]
    elif untrained:
        sizes = {"untrained": untrained.test_samples}
        sizes["trained"] = row.test_samples - untrained.test_samples
        loss = weighted_mean({"untrained": untrained.loss, "trained": loss}, sizes)
    told = {client: row.clients[client]["personal_loss"] for client in row.evaluated}
    losses = {client: own for client, own in told.items() if own is not None}
    return BestRound(round=row.round, losses=losses, loss=loss, clients=clients)


def _is_better(new: BestRound, best: BestRound, sizes: dict[str, int]) -> bool:
    """Compare the same clients: a round must not win because a hard one was absent from it."""
    now, then = new.loss, best.loss
    if new.clients != best.clients:
        common = [client for client in new.losses if client in best.losses]
        if not common:
            return len(new.clients) > max(len(best.clients), len(best.losses))
        now, then = (weighted_mean({c: of.losses[c] for c in common}, sizes) for of in (new, best))
    return now is not None and then is not None and now < then


def has_run_out(state: ServerState, patience: int, eval_every: int) -> bool:
    """Tell whether the rounds that are scored so far show no gain for `patience` of them."""
    progress = state.progress
    last_scored = (progress.round - 1) // eval_every * eval_every
    return progress.best is not None and last_scored - progress.best.round >= patience
