"""Scores that reach the server only as a secure sum."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ConfigRecord

from strategies.engine.federation import Federation
from strategies.engine.roster import Member
from strategies.engine.scoring import Scoring, figures_of
from strategies.engine.secure_sum import NoSumError, SecureSum
from strategies.engine.state import SCORES, Baseline, RoundMetrics, id_order
from strategies.protocol.messages import Report
from strategies.protocol.reasons import BadMessageError, Cause, Reason
from strategies.secure.scores import MOST_ENTRIES, scores_from_vector
from task.objectives.tallies import site_metrics

_EVERYONE = "sum"


def scoring_for(federation: Federation, row: RoundMetrics | None) -> Scoring:
    if row and federation.settings.sums_scores:
        return SummedScoring(row, federation)
    return Scoring(row, federation.state.progress.clients)


class SummedScoring(Scoring):
    """The sum counts as the report of one client, who holds all the samples."""

    _row: RoundMetrics

    def __init__(self, row: RoundMetrics, federation: Federation) -> None:
        super().__init__(row, federation.state.progress.clients)
        self._federation = federation

    def orders(
        self, online: Mapping[str, Member], config: ConfigRecord, counted_in: RoundMetrics | None
    ) -> dict[str, Any]:
        members, row = self.wanted() & online.keys(), self._row
        common = members, row.round + 1, config, counted_in or row
        self._sum = SecureSum.open(self._federation, online, "scores", *common)
        histograms = all(self._clients[client].shares_histograms for client in members)
        return {"sums": self._sum.invitation, "histograms": histograms}

    def _take_report(self, client: str, report: Report) -> None:
        try:
            self._sum.take_offer(client, report, range(MOST_ENTRIES))
        except BadMessageError as error:
            self._missing[client] = error.reason

    def finish(self) -> None:
        row, summed = self._row, self._sum
        try:
            summed.collect()
            form = summed.offers[summed.survivors[0]].form
            scores = scores_from_vector(summed.unmask(), form)
            if scores.samples != sum(self._clients[c].test_samples for c in summed.survivors):
                raise ValueError("it does not cover the held-out samples")
        except (NoSumError, ValueError) as error:
            cause = str(error) if isinstance(error, NoSumError) else "the sum of scores is invalid"
            self._missing |= dict.fromkeys(summed.offers, Reason(Cause.FAILED, cause))
        else:
            stamp = summed.session.stamp
            report = self._reports[_EVERYONE] = Report(stamp=stamp, client=_EVERYONE, scores=scores)
            for name, value in figures_of(report).items():
                setattr(row, name, value)
            row.evaluated = sorted(summed.survivors, key=id_order)
        for client in row.evaluated:
            own = dict.fromkeys(SCORES) | {"test_samples": self._clients[client].test_samples}
            row.clients.setdefault(client, {}).update(own)
        absent = (self._missing | summed.lost).items()
        row.not_evaluated = {c: str(why) for c, why in absent if c not in row.evaluated}

    def baseline(self) -> Baseline | None:
        scores = self._reports[_EVERYONE].scores if self._reports else None
        tally = scores.of_baseline if scores else None
        return Baseline(metrics=site_metrics(tally), clients={}) if tally else None
