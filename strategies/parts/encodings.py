"""Encodings: what goes on the wire. `transfer-precision` then applies to whatever they give."""

from abc import ABC, abstractmethod
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from strategies.parts.client_rules import ClientRule, Update
from strategies.parts.part import Feature, Part
from strategies.protocol.sparse import Masked, dense
from task.common import Tensor


class Encoding(Part, ABC):
    """Turns a client's trained weights into its upload. With none, the weights go as they are."""

    @abstractmethod
    def encode(self, update: Update, rule: ClientRule[Any]) -> Update:
        """Return `update` with other tensors. `rule` is the client that made it."""


class Changes(Encoding):
    """Uploads the cumulative update c = x - y (Wang et al., NeurIPS 2020) in place of y."""

    provides = refuses = (Feature.CHANGES,)

    def encode(self, update: Update, rule: ClientRule[Any]) -> Update:
        tensors = dict(update.tensors)
        for name in tensors.keys() - {*rule.learner.layout.buffers, *rule.only_averaged}:
            x, y = rule.model[name], tensors[name]
            if isinstance(y, Masked):
                tensors[name] = Masked(y.kept, x[y.kept] - y.values)
            else:
                tensors[name] = x - dense(y)
        return replace(update, tensors=tensors)


def keep_most_changed(
    tensor: Tensor, before: Tensor, share: Fraction, group_size: int
) -> Tensor | Masked:
    """Keep about `share` of each run of `group_size` entries: those that changed most.

    Every group loses one entry at least and keeps one at least. Among ties, the lower index is
    left out. The share is a fraction so that halves are exact, and round to even.
    """
    if group_size < 2:
        return tensor
    left_out = min(max(round(group_size * (1 - share)), 1), group_size - 1)
    change = np.abs(tensor - before).reshape(-1, group_size)
    # Partitioning finds the threshold in linear time, where a stable sort would not.
    threshold = np.partition(change, left_out - 1, axis=1)[:, left_out - 1 : left_out]
    below, tied = change < threshold, change == threshold
    ties_to_drop = left_out - below.sum(axis=1, keepdims=True)
    kept = ~(below | (tied & (tied.cumsum(axis=1) <= ties_to_drop))).reshape(tensor.shape)
    return Masked(kept, tensor[kept])
