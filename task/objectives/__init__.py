"""What training minimises, what scoring reports, and what a prediction is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from task.common import Tensor
from task.metrics import Metrics

if TYPE_CHECKING:
    import torch

    from task.data.spec import ObjectiveName
    from task.objectives.tallies import Tally

Measure = Callable[["torch.Tensor", "torch.Tensor"], "torch.Tensor"]


@dataclass(frozen=True)
class Objective:
    """A client minimises the mean of `loss` over its samples. Its `Task` chooses the objective.

    Attributes:
        loss: Maps `(outputs, targets)` to the batch's mean loss.
        score: Maps `(outputs, targets)` to one value in [0, 1] per sample, or is `None`.
        tally: Maps the arrays `(outputs, targets)` of all of a client's held-out samples to the
            counts that its metrics come from, or to `None` if it has no metrics for them.
        name: Which of the built-in objectives this is.
    """

    loss: Measure
    score: Measure | None
    tally: "Callable[[Tensor, Tensor], Tally | None] | None" = None
    name: "ObjectiveName | None" = None

    @property
    def has_metrics(self) -> bool:
        return self.tally is not None

    def metrics(self, outputs: Tensor, targets: Tensor) -> Metrics:
        """Return the exact metrics of these samples, or nothing if they have none."""
        from task.objectives.tallies import site_metrics

        tally = self.tally(outputs, targets) if self.tally else None
        return site_metrics(tally) if tally else {}

    def baseline_metrics(self, outputs: Tensor, targets: Tensor) -> Metrics:
        """Return the metrics of the best constant for `targets`, in place of these `outputs`."""
        from task.objectives.baseline import baseline_tally
        from task.objectives.tallies import site_metrics

        tally = self.tally(outputs, targets) if self.tally else None
        tally = tally and baseline_tally(self, targets, targets, tally)
        return site_metrics(tally) if tally else {}
