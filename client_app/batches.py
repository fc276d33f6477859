"""Answers a batch of simulated clients' messages one by one, and adds up their updates."""

import copy
from collections.abc import Callable
from itertools import islice
from typing import cast

import numpy as np
from flwr.app import Error, Message, MetricRecord, RecordDict

from strategies.parts.combiners import Mean
from strategies.protocol import wire
from strategies.protocol.batches import (
    GROUPS,
    PARTIAL_SUM,
    Summand,
    pack_batch,
    ticket_in,
    unpack_batch,
)
from strategies.protocol.messages import Report
from task.common import Tensor

_FEWEST_SUMMANDS = 3  # A sum is in float64, and so as large as two updates.


def answer_batch(batch: Message, answer: Callable[[Message], Message]) -> Message:
    """Return the reply to a batch. `answer` gives one client's reply, which may be an error."""
    contents = (member for member in unpack_batch(batch.content) if isinstance(member, RecordDict))
    replies: list[RecordDict | Error] = []
    for size in cast(list[int], batch.content[GROUPS]["sizes"]):
        replies += _answer_group(batch, list(islice(contents, size)), answer)
    return Message(pack_batch(replies), reply_to=batch)


def _answer_group(
    batch: Message, contents: list[RecordDict], answer: Callable[[Message], Message]
) -> list[RecordDict | Error]:
    """Return the replies to some of a batch's members, with their updates as one sum."""
    summands = [ticket_in(content).summand for content in contents]
    is_worth_it = len(summands) - summands.count(None) >= _FEWEST_SUMMANDS
    total, replies = _PartialSum(), list[RecordDict | Error]()
    for content, summand in zip(contents, summands, strict=True):
        request = copy.copy(batch)
        request.content = content
        reply = answer(request)
        replies.append(reply.error if reply.has_error() else reply.content)
        if summand and is_worth_it and reply.has_content():
            total.take_update(reply.content, summand)
    total.attach()
    return replies


def _is_finite(tensor: Tensor) -> bool:
    """Test the sum of squares, which is quicker. If only that overflows, the server decides."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.vdot(tensor, tensor)))


class _PartialSum:
    """Σ w_i u_i / a_i over a group. An update that is not as expected stays in its reply."""

    def __init__(self) -> None:
        self._mean, self._count = Mean(), 0
        self._last: RecordDict | None = None

    def take_update(self, reply: RecordDict, summand: Summand) -> None:
        """Move the update from `reply` into the sum, and leave the number of its bytes there."""
        records, report = wire.arrays_in(reply), wire.unpack_header(reply, Report).training
        if records.keys() != {wire.VALUES} or (report and not summand.expects(report)):
            return
        update = wire.unpack_model(records[wire.VALUES])
        if wire.signature(update) != summand.tensors or not all(map(_is_finite, update.values())):
            return
        for name, tensor in update.items():
            normaliser = 1.0 if name in summand.plain else summand.normaliser
            self._mean.add(name, tensor, summand.weight, normaliser)
        self._count, self._last = self._count + 1, reply
        size = wire.payload_bytes(records.values())
        reply[wire.SUMMED] = MetricRecord({"bytes": size, "number": self._count})
        del reply[wire.VALUES]

    def attach(self) -> None:
        """Put the sum into the last reply that has a part in it."""
        if self._last is not None:
            self._last[PARTIAL_SUM] = wire.pack_model(self._mean.totals)
