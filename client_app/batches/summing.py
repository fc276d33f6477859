"""Adds up simulated clients' updates at their worker, so that only the sum travels."""

import cmath
from dataclasses import dataclass

import numpy as np
from flwr.app import MetricRecord, RecordDict

from strategies.parts.combiners import Mean
from strategies.protocol import wire
from strategies.protocol.batches import PARTIAL_SUM, Summand, add_partial_sum
from strategies.protocol.messages import TrainingReport
from task.common import Tensors


@dataclass
class SumSlot:
    """Holds a client's update for a partial sum, which adds it only if the client then succeeds."""

    summand: Summand
    update: Tensors | None = None

    def accept(self, update: Tensors, report: TrainingReport | None) -> bool:
        """Take the update if it is as the server expects. Any other must go in the reply."""
        is_expected = (
            (report is None or self.summand.expects(report))
            and wire.signature(update) == self.summand.tensors
            and _are_finite(update)
        )
        self.update = update if is_expected else None
        return is_expected


class PartialSum:
    """Σ w_i u_i / a_i over some groups of one series."""

    def __init__(self, series: int) -> None:
        self._series, self._count, self._of_group = series, 0, Mean()
        self._sums: Tensors = {}
        self._last: RecordDict | None = None

    def add(self, slot: SumSlot, reply: RecordDict) -> None:
        """Add the slot's update, if it has one, and say so in its client's `reply`."""
        summand, update = slot.summand, slot.update
        if update is None:
            return
        for name, tensor in update.items():
            normaliser = 1.0 if name in summand.plain else summand.normaliser
            self._of_group.add(name, tensor, summand.weight, normaliser)
        self._count, self._last = self._count + 1, reply
        reply[wire.SUMMED] = MetricRecord(
            {"bytes": wire.packed_bytes(update), "series": self._series, "number": self._count}
        )

    def end_group(self) -> None:
        """Add the updates since the last call, as one sum, to those before."""
        add_partial_sum(self._sums, self._of_group.totals)
        self._of_group = Mean()

    def attach(self) -> None:
        """Put the sum into the last reply that has a part in it."""
        if self._last is not None:
            self._last[PARTIAL_SUM] = wire.pack_model(self._sums)


@np.errstate(all="ignore")
def _are_finite(tensors: Tensors) -> bool:
    """Tell whether each tensor's sum of squares is finite, which is quicker than testing entries.

    If only that sum overflows, the update goes in the reply, and the server checks it.
    """
    return all(cmath.isfinite(np.vdot(tensor, tensor)) for tensor in tensors.values())
