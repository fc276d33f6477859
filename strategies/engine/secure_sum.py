"""The server's side of one secure sum: it carries the members' messages, and adds their vectors."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord

from strategies.engine.federation import Federation
from strategies.engine.roster import Member
from strategies.engine.state import RoundMetrics, id_order
from strategies.protocol import wire
from strategies.protocol.messages import UPLOAD, Report
from strategies.protocol.reasons import BadMessageError, Cause, Reason
from strategies.protocol.sums import Answer, Offer, Purpose, Step, StepName
from strategies.protocol.wire import Reply
from strategies.secure.session import Session
from strategies.secure.unmasking import unmasked
from task.common import Tensor

# The share of round-timeout for a step that carries only keys. The masked upload is as large as
# a model, and gets all of it.
_STEP_SHARE = 0.1


class NoSumError(Exception):
    """The sum is given up. The text completes "it was skipped because"."""


@dataclass
class SecureSum:
    """Call `take_offer` for each member, then `collect`, and then `unmask`."""

    federation: Federation
    online: Mapping[str, Member]
    session: Session
    config: ConfigRecord
    row: RoundMetrics
    """Where its bytes are counted."""
    offers: dict[str, Offer] = field(default_factory=dict)
    """After `collect`, of the members that have shared their keys."""
    survivors: tuple[str, ...] = ()
    """The members whose vectors are in `total`."""
    total: Tensor = field(default_factory=lambda: np.zeros(0, np.uint64))
    lost: dict[str, Reason] = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        federation: Federation,
        online: Mapping[str, Member],
        purpose: Purpose,
        members: Iterable[str],
        round: int,
        config: ConfigRecord,
        row: RoundMetrics,
    ) -> Self:
        session = Session(
            stamp=federation.stamp(round),
            purpose=purpose,
            members=tuple(sorted(members, key=id_order)),
            min_clients=max(federation.settings.min_clients, federation.roster.fewest_sites),
        )
        return cls(federation, online, session, config, row)

    @property
    def invitation(self) -> dict[Purpose, tuple[str, ...]]:
        return {self.session.purpose: self.session.members}

    def take_offer(self, client: str, report: Report, lengths: range) -> None:
        offer = report.offers.get(self.session.purpose)
        if offer is None or offer.client != client or offer.length not in lengths:
            raise BadMessageError("it offered nothing that fits the secure sum")
        try:
            self.session.check(offer)
        except ValueError as error:
            raise BadMessageError(str(error)) from None
        self.offers[client] = offer

    def collect(self, simulated_losses: Collection[str] = ()) -> None:
        """Rounds 1 and 2 of the protocol."""
        self._keep_alike()
        offers, sealed = tuple(self.offers.values()), {}

        def take_shares(client: str, answer: Answer, _: Reply) -> None:
            if answer.sealed.keys() != self.offers.keys() - {client}:
                raise BadMessageError("it did not share its keys with every other member")
            sealed[client] = answer.sealed

        sharers = self._ask("shares", self.offers, lambda _: {"offers": offers}, take_shares)
        self.offers = {client: self.offers[client] for client in sharers}
        # The last entry counts the vectors, and so shows whether the masks have cancelled.
        self.total = np.zeros(offers[0].length + 1, np.uint64)

        def shares_for(client: str) -> dict[str, Any]:
            return {"sealed": {c: sealed[c][client] for c in sharers if c != client}}

        def take_vector(client: str, _: Answer, reply: Reply) -> None:
            if client in simulated_losses:
                raise BadMessageError("second upload", Cause.SIMULATED)
            array = reply.content.array_records.get(wire.MASKED_VECTOR, ArrayRecord()).get("vector")
            if array is None:
                raise BadMessageError("the reply holds no masked vector")
            self.total += wire.expect_array("its vector", array, self.total.dtype, self.total.shape)

        self.survivors = self._ask("masked upload", sharers, shares_for, take_vector)

    def unmask(self) -> Tensor:
        """Rounds 3 and 4. Returns the sum of the survivors' vectors."""
        session, signatures, revealed = self.session, {}, {}

        def take_signature(client: str, answer: Answer, _: Reply) -> None:
            text = session.survivors_text(self.survivors)
            session.verify(self.offers[client], answer.signature or b"", text)
            signatures[client] = answer.signature

        def take_shares(client: str, answer: Answer, _: Reply) -> None:
            if answer.shares.keys() != self.offers.keys():
                raise BadMessageError("it did not give a share of every member")
            revealed[client] = answer.shares

        survivors = {"survivors": self.survivors}
        signers = self._ask("consistency", self.survivors, lambda _: survivors, take_signature)
        self._ask("unmasking", signers, lambda _: {"signatures": signatures}, take_shares)
        try:
            total = unmasked(session, self.total, self.offers, self.survivors, revealed)
            if total[-1] != len(self.survivors):
                raise ValueError("the masks do not cancel")
        except ValueError as error:
            raise NoSumError(f"a client broke the secure sum: {error}") from None
        return total[:-1].view(np.int64)

    def _keep_alike(self) -> None:
        """The members would all refuse to go on with one that differs."""
        counts = Counter(offer.summand for offer in self.offers.values())
        for client, offer in list(self.offers.items()):
            if offer.summand != counts.most_common(1)[0][0]:
                self.lost[client] = Reason(Cause.INVALID, "what it would add differs in its form")
                del self.offers[client]
        self._need(self.offers, "offered their keys")

    def _ask(
        self,
        name: StepName,
        clients: Iterable[str],
        fields: Callable[[str], dict[str, Any]],
        take: Callable[[str, Answer, Reply], None],
    ) -> tuple[str, ...]:
        """Return the clients whose answers `take` has accepted."""
        federation, stamp = self.federation, self.session.stamp
        deadline = federation.deadline(1.0 if name == "masked upload" else _STEP_SHARE)
        requests, accepted = {}, []
        for client in clients:
            if client not in self.online:
                self.lost[client] = Reason(Cause.NOT_CONNECTED, exchange=name)
                continue
            step = Step(purpose=self.session.purpose, name=name, **fields(client))
            self.row.bytes_down += wire.header_bytes(step)
            common = self.online[client], UPLOAD, stamp.round, deadline, self.config
            requests[client] = federation.request(*common, {}, stamp=stamp, step=step)
        replies = federation.deliver(list(requests.values()), deadline)
        for client, reply in federation.answers(requests, replies, stamp):
            if isinstance(reply, Reason):
                self.lost[client] = Reason(reply.cause, reply.detail, name)
                continue
            self.row.bytes_up += reply.counted_bytes
            try:
                take(client, reply.report.answer or Answer(), reply)
                accepted.append(client)
            except BadMessageError as error:
                self.lost[client] = error.reason
            except ValueError as error:
                self.lost[client] = Reason(Cause.INVALID, str(error), name)
        self._need(accepted, f"answered the step {name}")
        return tuple(accepted)

    def _need(self, clients: Collection[str], done: str) -> None:
        if len(clients) < (needed := self.session.threshold):
            raise NoSumError(f"{len(clients)} clients {done}, and the secure sum needs {needed}")
