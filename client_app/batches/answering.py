"""Answers a batch of simulated clients' messages one by one, and adds up their updates."""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any, cast

from flwr.app import Error, Message, RecordDict

from client_app.batches.summing import PartialSum, SumSlot
from strategies.protocol.batches import (
    GROUPS,
    GROUPS_IN_A_SERIES,
    pack_batch,
    ticket_in,
    unpack_batch,
)

_FEWEST_SUMMANDS = 3  # A sum is in float64, and so as large as two updates.

Answer = Callable[[Message, SumSlot | None], RecordDict | Error]
"""Gives one client's reply. Given a slot, it may put the update there and not in the reply."""


def answer_batch(batch: Message, answer: Answer) -> RecordDict:
    """Return the reply to a batch."""
    contents = (member for member in unpack_batch(batch.content) if isinstance(member, RecordDict))
    first, sizes = (cast(Any, batch.content[GROUPS][key]) for key in ("first", "sizes"))
    replies, total = list[RecordDict | Error](), PartialSum(first // GROUPS_IN_A_SERIES)
    for group, size in enumerate(sizes, first):
        series, place = divmod(group, GROUPS_IN_A_SERIES)
        continues_from_start = place > 0 and group - place >= first
        if not continues_from_start:
            total.attach()
            total = PartialSum(series)
        replies += _answer_group(batch, list(islice(contents, size)), answer, total)
    total.attach()
    return pack_batch(replies)


def _answer_group(
    batch: Message, contents: list[RecordDict], answer: Answer, total: PartialSum
) -> list[RecordDict | Error]:
    """Return the replies to some of a batch's members, whose updates go into `total`."""
    summands = [ticket_in(content).summand for content in contents]
    is_worth_it = len(summands) - summands.count(None) >= _FEWEST_SUMMANDS
    replies = []
    for content, summand in zip(contents, summands, strict=True):
        request = copy.copy(batch)
        request.content = content
        slot = SumSlot(summand) if summand and is_worth_it else None
        replies.append(reply := answer(request, slot))
        if slot and isinstance(reply, RecordDict):
            total.add(slot, reply)
    total.end_group()
    return replies
