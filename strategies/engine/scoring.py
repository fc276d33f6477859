"""Collects the clients' scores of one round, and pools them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ConfigRecord

from strategies.engine.roster import Member
from strategies.engine.state import SCORES, Baseline, ClientRecord, Metrics, RoundMetrics, id_order
from strategies.protocol.messages import Report
from strategies.protocol.reasons import Cause, Reason
from strategies.protocol.wire import Reply
from task.objectives.tallies import plots, pooled_metrics, site_metrics
from task.training.plan import Score

_KINDS = ("global", "personal")


class Scoring:
    """Fills `row` in. Without a row, no score is wanted.

    `on_test` scores are of samples that the clients have not counted when they joined.
    """

    def __init__(
        self, row: RoundMetrics | None, clients: Mapping[str, ClientRecord], on_test: bool = False
    ) -> None:
        self._row, self._clients, self._on_test = row, clients, on_test
        asked = (c for c, own in clients.items() if own.test_samples or on_test) if row else ()
        self._missing = dict.fromkeys(asked, Reason(Cause.NOT_CONNECTED))
        self._reports: dict[str, Report] = {}

    def wanted(self) -> set[str]:
        return set(self._missing)

    def wants(self, client: str) -> bool:
        return client in self._missing

    def orders(
        self, online: Mapping[str, Member], config: ConfigRecord, counted_in: RoundMetrics | None
    ) -> dict[str, Any]:
        """Return what the messages that ask for scores must say besides."""
        return {}

    def take(self, client: str, answer: Reply | Reason) -> None:
        if not self.wants(client):
            return
        if isinstance(answer, Reason):
            self._missing[client] = answer
        else:
            self._take_report(client, answer.report)

    def _take_report(self, client: str, report: Report) -> None:
        scores = report.scores
        is_whole = scores and (
            self._on_test or scores.samples == self._clients[client].test_samples
        )
        if scores and is_whole and scores.is_consistent():
            self._reports[client] = report
        elif scores or not self._on_test:
            fault = "it did not score all of its held-out samples"
            self._missing[client] = Reason(Cause.INVALID, fault)
            return
        del self._missing[client]

    def finish(self) -> None:
        """Give the row its figures, over the held-out samples of those who answered."""
        row = self._row
        if row is None:
            return
        row.evaluated = sorted(self._reports, key=id_order)
        row.not_evaluated = {client: str(reason) for client, reason in self._missing.items()}
        sizes = {}
        for client in row.evaluated:
            report = self._reports[client]
            assert report.scores is not None
            sizes[client] = report.scores.samples
            details = row.clients.setdefault(client, {"device": report.device})
            details |= {"test_samples": sizes[client], **figures_of(report)}
        for name in SCORES:
            setattr(row, name, weighted_mean({c: row.clients[c][name] for c in sizes}, sizes))
        shared, own = map(self._scores, _KINDS)
        row.global_metrics = _pooled(shared)
        row.personal_metrics = row.global_metrics if own == shared else _pooled(own)

    def plots(self) -> dict[str, dict[str, Any] | None]:
        tallies = {k: [s.tally for s in self._scores(k) if s and s.tally] for k in _KINDS}
        return {kind: plots(found) if found else None for kind, found in tallies.items()}

    def baseline(self) -> Baseline | None:
        found = {c: r.scores.of_baseline for c, r in self._reports.items() if r.scores}
        ordered = sorted(found.items(), key=lambda item: id_order(item[0]))
        tallies = {client: tally for client, tally in ordered if tally}
        if not tallies or len(tallies) < len(found):
            return None
        clients = {client: site_metrics(tally) for client, tally in tallies.items()}
        return Baseline(metrics=pooled_metrics(list(tallies.values())), clients=clients)

    def _scores(self, kind: str) -> list[Score | None]:
        return [_score_in(self._reports[c], kind) for c in sorted(self._reports, key=id_order)]


def weighted_mean(values: Mapping[str, float | None], weights: Mapping[str, int]) -> float | None:
    if not values or None in values.values():
        return None
    total = sum((value or 0.0) * weights[key] for key, value in values.items())
    return _finite(total / sum(weights[key] for key in values))


def _score_in(report: Report, kind: str) -> Score | None:
    assert report.scores is not None
    if kind == "global":
        return report.scores.of_global
    return report.scores.of_personal or report.scores.of_global


def figures_of(report: Report) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(SCORES)
    for kind in _KINDS:
        score = _score_in(report, kind)
        metrics: Metrics = {}
        if score:
            figures[f"{kind}_accuracy"] = _finite(score.accuracy)
            figures[f"{kind}_loss"] = _finite(score.loss)
            for tally in filter(None, (score.tally, score.means)):
                metrics |= site_metrics(tally)
        figures[f"{kind}_metrics"] = metrics or None
    return figures


def _pooled(scores: Sequence[Score | None]) -> Metrics | None:
    """Pool only what every client has given: one whose outputs are not finite has no tally."""
    metrics: Metrics = {}
    for field in ("tally", "means"):
        tallies = [getattr(score, field, None) for score in scores]
        if tallies and all(tallies):
            metrics |= pooled_metrics([tally for tally in tallies if tally])
    return metrics or None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
