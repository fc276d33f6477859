"""What a client says about its held-out samples, and the metrics that follow from it.

A tally holds counts, sums and histograms. It comes from a site that the server does not trust,
so each kind checks its own bounds and consistency when it is read.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from task.objectives.tallies.base import BaseTally, Metrics
from task.objectives.tallies.concordance import ConcordanceTally
from task.objectives.tallies.labels import LabelTally
from task.objectives.tallies.means import MeanTally, RateTally
from task.objectives.tallies.residuals import ResidualTally

__all__ = ["MeanTally", "Metrics", "Tally", "plots", "pooled_metrics", "site_metrics"]

Tally = Annotated[
    LabelTally | ResidualTally | ConcordanceTally | MeanTally | RateTally,
    Field(discriminator="kind"),
]


def site_metrics(tally: Tally) -> Metrics:
    """Return one client's metrics. One that is undefined on its samples is `None`."""
    return pooled_metrics([tally])


def pooled_metrics(tallies: Sequence[Tally]) -> Metrics:
    """Return the metrics of all the clients' samples together.

    If the tallies differ in their objective or their classes, every metric is `None`. If some
    client gives only its rates, the result is the mean of all the clients' rates.
    """
    if any(isinstance(tally, RateTally) for tally in tallies):
        tallies = [t.aggregates(1) if isinstance(t, LabelTally) else t for t in tallies]
    alike = _of_commonest_form(tallies)
    metrics = alike[0].metrics(alike) if alike else {}
    return metrics if len(alike) == len(tallies) else dict.fromkeys(metrics)


def plots(tallies: Sequence[Tally]) -> dict[str, Any]:
    """Return the numbers of the objective's plots, for all the clients' samples together."""
    alike = _of_commonest_form(tallies)
    return alike[0].plots(alike) if alike and len(alike) == len(tallies) else {}


def _of_commonest_form(tallies: Sequence[BaseTally]) -> Sequence[BaseTally]:
    if len(tallies) < 2:
        return tallies
    [(form, _)] = Counter(tally.form for tally in tallies).most_common(1)
    return [tally for tally in tallies if tally.form == form]
