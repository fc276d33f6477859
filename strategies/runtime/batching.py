"""Sends the requests of many small simulated clients in few messages, and takes the replies apart.

A message costs several milliseconds, which is as long as a small client trains. A worker adds up
the updates of each *group* of requests. The groups depend on the requests alone, so the sums'
rounding is fixed. Only how many groups share a message depends on the workers.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from flwr.app import ConfigRecord, Message, Metadata, MetricRecord

from strategies.protocol.batches import (
    GROUPS,
    TICKET,
    Summand,
    Ticket,
    pack_batch,
    ticket_in,
    unpack_batch,
)

_MOST_CLIENTS, _MOST_SAMPLES, _MOST_BYTES = 64, 512, 48 << 20
"""What fills a group: its clients, the samples in their training steps, or their models."""
_FEWEST_FOR_A_WORKER, _FEWEST_WITH_SUMS = 4, 8
"""Fewer groups would leave some workers idle while others finish."""
_MOST_IN_A_BATCH = 4
"""A message holds at most the work of so many full groups."""
_IDS = itertools.count()

Group = list[Message]
Batch = list[Group]


def ticket_for(samples: float, model_bytes: int, summand: Summand | None) -> Ticket:
    """Return the ticket of a request whose work is like training on so many `samples`."""
    share = max(1 / _MOST_CLIENTS + samples / _MOST_SAMPLES, model_bytes / _MOST_BYTES)
    return Ticket(share=min(share, 1.0), summand=summand)


def with_ticket(request: Message, ticket: ConfigRecord) -> Message:
    """Return a request that may go in a batch."""
    request.content[TICKET] = ticket
    # A reply names its request by an id, which a grid gives only to the batch.
    old = request.metadata
    route = old.run_id, f"in-batch-{next(_IDS)}", old.src_node_id, old.dst_node_id
    metadata = Metadata(*route, "", old.group_id, old.created_at, old.ttl, old.message_type)
    return Message(content=request.content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def in_batches(requests: Sequence[Message], workers: int, model_bytes: int) -> list[Batch]:
    """Divide the requests, in their order, into batches of one type and about equal work."""
    batches: list[Batch] = []
    for _, alike in itertools.groupby(requests, lambda request: request.metadata.message_type):
        members = list(alike)
        tickets = [ticket_in(request.content) for request in members]
        shares = [ticket.share for ticket in tickets]
        if not any(ticket.summand for ticket in tickets):
            groups = _in_groups(members, shares, _FEWEST_FOR_A_WORKER * workers)
            batches += [[group] for group in groups]
            continue
        groups = _in_groups(members, shares, _FEWEST_WITH_SUMS)
        needed = max(sum(shares) / _MOST_IN_A_BATCH, len(members) * model_bytes / _MOST_BYTES)
        # A share is capped at 1, which hides how long that client takes, so nothing is merged.
        count = len(groups) if max(shares) == 1 else workers * math.ceil(needed / workers)
        ends = sorted({len(groups) * number // count for number in range(count + 1)})
        batches += [groups[start:end] for start, end in itertools.pairwise(ends)]
    return batches


def _in_groups(requests: list[Message], shares: list[float], fewest: int) -> list[Group]:
    """Cut the requests into groups of about equal work, aiming for at least `fewest`."""
    size = sum(shares) / max(math.ceil(sum(shares)), fewest)
    ends = itertools.accumulate(shares)
    numbers = ((end - share / 2) // size for end, share in zip(ends, shares, strict=True))
    numbered = itertools.groupby(zip(numbers, requests, strict=True), lambda pair: pair[0])
    return [[request for _, request in group] for _, group in numbered]


def members_of(batch: Batch) -> list[Message]:
    """Return the requests of all the batch's groups."""
    return [request for group in batch for request in group]


def deliver_batches(
    batches: Sequence[Batch], deliver: Callable[[list[Message]], Iterator[Message]]
) -> Iterator[Message]:
    """Have `deliver` send each batch as one message, and yield the replies to its members."""
    counts: Counter[str] = Counter()
    messages = []
    for batch in batches:
        kind = batch[0][0].metadata.message_type
        messages.append(_as_one(batch, first_group=counts[kind]))
        counts[kind] += len(batch)
    waiting = zip(messages, map(members_of, batches), strict=True)
    for reply in deliver(messages):
        request_id = reply.metadata.reply_to_message_id
        members = next(own for sent, own in waiting if sent.metadata.message_id == request_id)
        if len(members) == 1:
            yield reply
            continue
        answers = [reply.error] * len(members) if reply.has_error() else unpack_batch(reply.content)
        for request, answer in zip(members, answers, strict=True):
            yield Message(answer, reply_to=request)


def _as_one(batch: Batch, first_group: int) -> Message:
    members = members_of(batch)
    if len(members) == 1:
        return members[0]
    content, like = pack_batch(request.content for request in members), members[0].metadata
    content[GROUPS] = MetricRecord({"first": first_group, "sizes": list(map(len, batch))})
    return Message(
        content, like.dst_node_id, like.message_type, ttl=like.ttl, group_id=like.group_id
    )
