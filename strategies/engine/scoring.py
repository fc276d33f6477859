"""Fills a round's row with the clients' scores."""

import math
from collections.abc import Mapping

from strategies.engine.federation import Answer
from strategies.engine.state import ClientRecord, RoundMetrics, id_order

_MEASURES = ("global_accuracy", "personal_accuracy", "global_loss", "personal_loss")


class Scoring:
    def __init__(self, row: RoundMetrics, clients: Mapping[str, ClientRecord]) -> None:
        self._row, self._clients = row, clients
        self._scores: dict[str, dict[str, float | None]] = {}
        self._missing = {c: "not connected" for c, record in clients.items() if record.test_samples}
        self._devices: dict[str, str] = {}

    def wants(self, client: str) -> bool:
        return client in self._missing

    def take(self, client: str, answer: Answer | str) -> None:
        if not self.wants(client):
            return
        if isinstance(answer, str):
            self._missing[client] = answer
            return
        report = answer[0]
        if report.scores is None or report.scores.samples != self._clients[client].test_samples:
            self._missing[client] = "it did not score all of its held-out samples"
            return
        shared, own = report.scores.of_global, report.scores.of_personal
        accuracy, loss = (shared.accuracy, shared.loss) if shared else (None, None)
        values = (accuracy, own.accuracy, loss, own.loss)
        self._scores[client] = dict(zip(_MEASURES, map(_finite, values), strict=True))
        self._devices[client] = report.device
        del self._missing[client]

    def finish(self) -> None:
        """Write the means over every held-out sample of the clients that answered."""
        row = self._row
        row.evaluated, row.not_evaluated = sorted(self._scores, key=id_order), self._missing
        sizes = {client: self._clients[client].test_samples for client in row.evaluated}
        for client, size in sizes.items():
            detail = row.clients.setdefault(client, {"device": self._devices[client]})
            detail |= {"test_samples": size, **self._scores[client]}
        for measure in _MEASURES:
            values = {client: self._scores[client][measure] for client in sizes}
            setattr(row, measure, weighted_mean(values, sizes))


def weighted_mean(values: Mapping[str, float | None], weights: Mapping[str, int]) -> float | None:
    if not values or None in values.values():
        return None
    total = sum((value or 0.0) * weights[key] for key, value in values.items())
    return _finite(total / sum(weights[key] for key in values))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
