"""Metrics that are pooled as means over the clients' samples: a user's own, and bare rates."""

from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from task.objectives.tallies.base import BaseTally, Metrics, finite, require, weighted_mean

MAX_METRICS = 64


def _printable(name: str) -> str:
    require(name.isprintable(), "a metric's name must be printable")
    return name


Name = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_printable)]
Mean = Annotated[Annotated[float, Field(allow_inf_nan=True)] | None, AfterValidator(finite)]


class MeanTally(BaseTally):
    kind: Literal["means"] = "means"
    means: dict[Name, Mean] = Field(max_length=MAX_METRICS)
    """A value that is not finite counts as undefined, and becomes `None`."""

    def aggregates(self, fewest: int) -> Self:
        return self

    @classmethod
    def metrics(cls, tallies: Sequence[Self]) -> Metrics:
        names = dict.fromkeys(name for tally in tallies for name in tally.means)
        return {
            name: weighted_mean((tally.means.get(name), tally.samples) for tally in tallies)
            for name in islice(names, MAX_METRICS)
        }


class RateTally(MeanTally):
    """The metrics of a `LabelTally`, from a site that keeps the counts behind them."""

    kind: Literal["rates"] = "rates"  # type: ignore[assignment]
    of: tuple[Literal["classes", "multi-label"], int, int | None]
    """That tally's form."""

    @property
    def form(self) -> Hashable:
        return self.kind, self.of
