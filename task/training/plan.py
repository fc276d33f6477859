"""What one call of local training should do, and what came of it. Free of torch."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from task.common import Tensor
from task.objectives.tallies import MeanTally, Metrics, Tally, site_metrics

RatePolicy = Callable[[Mapping[str, float]], Mapping[str, float]]
"""Maps each parameter's gradient norm on an epoch's first batch to its rate for that epoch."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Local training, which ends at whichever of `epochs`, `steps` and `seconds` is given."""

    lr: float
    batch_size: int
    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None
    momentum: float = 0.0
    prox_mu: float = 0.0
    weight_decay: float = 0.0
    shuffle: bool = True
    drop_last: bool = False

    def for_epochs(self, epochs: int) -> "Plan":
        """Return this plan with its amount of work replaced by `epochs`."""
        return replace(self, epochs=epochs, steps=None, seconds=None)

    def batch_bounds(self, samples: int) -> list[tuple[int, int]]:
        """Return the start and end of each batch in one epoch."""
        size = self.batch_size
        if self.drop_last:
            return [(start, start + size) for start in range(0, samples - size + 1, size)]
        starts = list(range(0, samples, size))
        if size > 1 and len(starts) > 1 and samples - starts[-1] == 1:
            starts.pop()  # A lone sample has no batch statistics: it joins the batch before.
        return list(itertools.pairwise([*starts, samples]))

    def total_steps(self, samples: int) -> int | None:
        """Return the steps that this plan takes, or `None` if the clock decides."""
        per_epoch = len(self.batch_bounds(samples))
        if per_epoch == 0:
            return 0
        return self.steps if self.epochs is None else self.epochs * per_epoch

    def orders(self, samples: int, rng: np.random.Generator) -> Iterator[Tensor]:
        """Yield each epoch's order of samples, without end."""
        while True:
            yield rng.permutation(samples) if self.shuffle else np.arange(samples)


@dataclass(frozen=True)
class Fit:
    """The steps taken, their mean loss, and the accuracy over the last epoch's worth of them."""

    steps: int
    loss: float
    accuracy: float | None


@dataclass(frozen=True)
class Score:
    """The means over the held-out samples, and what their other metrics are worked out from."""

    loss: float
    accuracy: Annotated[float, Field(ge=0, le=1)] | None
    tally: Tally | None = None
    means: MeanTally | None = None
    """The task's own metrics."""

    def metrics(self) -> Metrics:
        tallies = filter(None, (self.tally, self.means))
        return {name: value for tally in tallies for name, value in site_metrics(tally).items()}
