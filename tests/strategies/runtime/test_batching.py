"""How a simulation's requests are divided among messages."""

import pytest
from flwr.app import RecordDict

from novalayer.adapter.envelope import local_message
from strategies.protocol.batches import Summand
from strategies.protocol.wire import pack_header
from strategies.runtime.batching import in_batches, members_of, ticket_for, with_ticket

SUMMAND = Summand(
    samples=50, steps=5, scalars={}, tensors="", weight=50.0, normaliser=1.0, plain=frozenset()
)
SMALL_MODEL = 400_000


def requests_of(samples, model_bytes=SMALL_MODEL):
    tickets = [pack_header(ticket_for(count, model_bytes, SUMMAND)) for count in samples]
    return [with_ticket(local_message(RecordDict(), "train"), ticket) for ticket in tickets]


def groups_in(batches):
    return [[id(request) for request in group] for batch in batches for group in batch]


@pytest.mark.parametrize(("workers", "messages"), [(1, 2), (2, 2), (3, 3), (8, 8), (64, 8)])
def test_light_groups_share_a_message_but_are_the_same_for_any_workers(workers, messages):
    requests = requests_of([50] * 50)
    batches = in_batches(requests, workers, SMALL_MODEL)
    assert len(batches) == messages
    assert [request for batch in batches for request in members_of(batch)] == requests
    assert groups_in(batches) == groups_in(in_batches(requests, 1, SMALL_MODEL))
    assert len(groups_in(batches)) == 8


def test_large_clients_go_one_to_a_message():
    assert len(in_batches(requests_of([600] * 40), 2, SMALL_MODEL)) == 40


def test_a_large_model_keeps_a_message_to_one_sum():
    batches = in_batches(requests_of([50] * 50, 6_500_000), 2, 6_500_000)
    assert [len(batch) for batch in batches] == [1] * 8
