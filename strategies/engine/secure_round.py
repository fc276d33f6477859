"""A round whose updates reach the server only as a secure sum."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from pydantic import BaseModel

from strategies.aggregator import in_dtypes_of
from strategies.algorithm import Algorithm
from strategies.engine.round import Round
from strategies.engine.secure_sum import NoSumError, SecureSum
from strategies.engine.selection import Selection
from strategies.engine.state import ClientRecord, RoundMetrics
from strategies.parts.exchanges import Exchange
from strategies.parts.warm_up import WarmUp
from strategies.protocol.messages import TrainingReport
from strategies.protocol.reasons import Cause, Reason
from strategies.protocol.sums import Offer, Purpose
from strategies.protocol.wire import Reply, digest
from strategies.secure.session import Session
from strategies.secure.vectors import from_vector
from strategies.summands import Summands
from task.common import Tensor, Tensors, log

_TOTAL = ".total"
# The fixed point rounds, so updates at the limit can sum to just above it.
_SLACK = 1e-3


class _Saved(BaseModel):
    """All that the round knows once it has its masked sum, but for the tensors."""

    basis: str
    """A digest of the model that the round began with."""
    session: Session
    offers: list[Offer]
    survivors: tuple[str, ...]
    is_unmasked: bool
    row: RoundMetrics
    row_before: RoundMetrics | None
    clients: dict[str, ClientRecord]
    chosen: list[str]
    least_weight: float = 0.0
    dropped: dict[str, Reason]
    reports: dict[str, TrainingReport]


class SecureRound(Round):
    _sum: SecureSum

    def __init__(self, selection: Selection, algorithm: Algorithm) -> None:
        super().__init__(selection, algorithm)
        first, shared = self._federation.roster.first, self._codec.model
        self._summands = Summands(
            model={name: tensor for name, tensor in shared.items() if name not in first.frozen},
            buffers=first.buffers,
            averaged=first.averaged,
            takes_weights=self._aggregator.takes_weights,
            auxiliary=self._auxiliary_sums.model,
            weighing=algorithm.weighing,
            least_weight=selection.least_weight,
            has_loss=not self._settings.is_private,
        )
        self._basis = digest(self.state.model, self._summands.model)
        self._unmasked: Tensor | None = None
        self._is_resumed = False

    def start(self, model: ArrayRecord, config: ConfigRecord) -> list[Message]:
        self._config = config
        self._is_resumed = self._restore()
        return [] if self._is_resumed else super().start(model, config)

    @property
    def losses_were_simulated(self) -> bool:
        chosen, dropped = self._selection.chosen, self.dropped
        real = [c for c in chosen if c in dropped and dropped[c].cause != Cause.SIMULATED]
        is_short = len(chosen) - len(dropped.keys() & chosen) < self._sum.session.threshold
        would_last = len(chosen) - len(real) + self._selection.unavailable
        return is_short and would_last >= self._sum.session.threshold

    def take_update(self, client: str, reply: Reply) -> None:
        self._take_offer(client, reply, self._summands.length)

    def take_figures(self, client: str, reply: Reply, like: Tensors) -> None:
        self._take_offer(client, reply, sum(tensor.size for tensor in like.values()))

    def mean_of_figures(self, like: Tensors) -> Tensors | None:
        try:
            self._sum.collect()
            sums = from_vector(self._sum.unmask(), like)
        except NoSumError as error:
            self.row.skipped = f"in the warm-up, {error}"
            self.dropped |= self._sum.lost
            return None
        samples = sum(map(self.samples, self._sum.survivors))
        return in_dtypes_of(like, {name: total / samples for name, total in sums.items()})

    def _take_offer(self, client: str, reply: Reply, length: int) -> None:
        self._sum.take_offer(client, reply.report, range(length, length + 1))

    def _open_sum(self, exchange: Exchange) -> dict[Purpose, tuple[str, ...]]:
        is_warm_up = isinstance(exchange, WarmUp)
        members = self.everyone() if is_warm_up else self._selection.chosen
        common = self.row.round, self._config, self.row
        purpose: Purpose = "warm-up" if is_warm_up else "updates"
        self._sum = SecureSum.open(self._federation, self.online, purpose, members, *common)
        return self._sum.invitation

    def _carry_out(self, replies: Iterable[Message]) -> None:
        if not self._is_resumed:
            super()._carry_out(replies)
        if self.row.skipped:
            return
        try:
            self._accept(self._total())
        except NoSumError as error:
            self.row.skipped = str(error)
        self.dropped |= {c: why for c, why in self._sum.lost.items() if c not in self._accepted}

    def _total(self) -> Tensor:
        if not self._is_resumed:
            losses = self._selection.simulated_loss
            self._sum.collect([client for client in losses if losses[client] == "second upload"])
            self._save()
        if self._unmasked is None:
            self._unmasked = self._sum.unmask()
            self._save()  # The clients forget their keys when the next round begins.
        return self._unmasked

    def _accept(self, total: Tensor) -> None:
        sums, auxiliary, loss = self._summands.read(total)
        reports = [self._reports[client] for client in self._sum.survivors]
        least = self._summands.least_weight
        clients = [(max(report.samples, least), report.scalars) for report in reports]
        setting = "clip-norm" if self._settings.part_choice("clip-norm") else "max-sum-norm"
        norm, limit = self._summands.norm(sums, clients), self._settings.part_choice(setting)
        if norm > limit * (1 + _SLACK) + _SLACK:
            raise NoSumError(f"the mean update has the norm {norm:.3g}, and {setting} is {limit:g}")
        self._aggregator.add_sums(clients, sums)
        self._auxiliary_sums.add_sums(clients, auxiliary)
        self._accepted = list(self._sum.survivors)
        if loss is not None and any(report.loss is None for report in reports):
            told = sum(report.samples * (report.loss or 0.0) for report in reports)
            self.row.train_loss = (loss + told) / sum(report.samples for report in reports)

    def _save(self) -> None:
        if self._federation.journal is None:
            return
        saved = _Saved(
            basis=self._basis,
            session=self._sum.session,
            offers=list(self._sum.offers.values()),
            survivors=self._sum.survivors,
            is_unmasked=self._unmasked is not None,
            row=self.row,
            row_before=self.state.progress.pending,
            clients=self._clients,
            chosen=self._selection.chosen,
            least_weight=self._summands.least_weight,
            dropped=self.dropped
            | {c: why for c, why in self._sum.lost.items() if c not in self._sum.survivors},
            reports={client: self._reports[client] for client in self._sum.survivors},
        )
        total = self._sum.total if self._unmasked is None else self._unmasked
        tensors = self.auxiliary | {_TOTAL: total}
        self._federation.journal.save(self.row.round, tensors, saved.model_dump_json())

    def _restore(self) -> bool:
        journal = self._federation.journal
        found = journal.load(self.row.round) if journal else None
        saved = found and _Saved.model_validate_json(found[1])
        if not found or not saved or saved.basis != self._basis:
            return False
        log.info("Round %d goes on from its saved sum.", self.row.round)
        total = found[0].pop(_TOTAL)
        self.row, self.auxiliary, self._stamp = saved.row, found[0], saved.session.stamp
        before: Any = self.state.progress.pending
        for name, value in saved.row_before or ():
            setattr(before, name, value)  # The loop that yields this row holds it already.
        self._clients.update(saved.clients)
        # The saved sum decides its own layout: the one of an earlier release may lack the loss.
        summands = replace(self._summands, least_weight=saved.least_weight, has_loss=False)
        self._summands = replace(summands, has_loss=saved.offers[0].length > summands.length)
        self._selection.chosen, self._reports = saved.chosen, saved.reports
        self.dropped.clear()
        self.dropped.update(saved.dropped)
        opened = SecureSum(self._federation, self.online, saved.session, self._config, self.row)
        offers = {offer.client: offer for offer in saved.offers}
        self._sum = replace(opened, offers=offers, survivors=saved.survivors, total=total)
        self._unmasked = total if saved.is_unmasked else None
        return True
