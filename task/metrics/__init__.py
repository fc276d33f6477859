"""Metrics of held-out samples, computed from states that add.

A metric's state is a few arrays of whole numbers, whose shapes do not depend on the samples. The
sum of the clients' states is the state of all their samples, exactly and in any order. So one
implementation serves a single client, a simulation and a secure sum.
"""

from task.metrics.base import Metrics
from task.metrics.classification import MAX_RANKED, RECALL

__all__ = ["MAX_RANKED", "RECALL", "Metrics"]
