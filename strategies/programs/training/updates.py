"""The reducers of a training round, where the server sees each client's reply."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from strategies.parts.aggregator import Aggregator, in_dtypes_of
from strategies.parts.algorithm import Algorithm
from strategies.parts.combiners import Mean, clipped
from strategies.programs.training.selection import Selection
from strategies.protocol import wire
from strategies.protocol.batches import PARTIAL_SUM, Summand, add_partial_sum
from strategies.protocol.messages import TrainingReport
from strategies.protocol.reasons import BadMessageError, Cause
from strategies.protocol.uploads import UploadCodec, unpack_auxiliary
from strategies.protocol.wire import Reply
from strategies.runtime.failures import UnresumableError
from strategies.runtime.federation import ReplyReducer
from task.common import Tensors

_FEWEST_FOR_PARTIAL_SUMS = 32
"""A smaller round adds its updates one by one, and so gives exactly the bytes that sites do."""
_DROPPED_FROM_SUM = "A client was dropped after a worker had added its update to others."


class TrainingReports(ReplyReducer[dict[str, TrainingReport]]):
    """Reduces the step `train`: checks each report against the work that was asked for."""

    def __init__(self, selection: Selection, aggregator: Aggregator) -> None:
        self._federation, self._aggregator = selection.federation, aggregator
        self._selection = selection
        self.lost = selection.dropped
        self.by_client: dict[str, TrainingReport] = {}

    def take(self, client: str, reply: Reply) -> None:
        federation, settings = self._federation, self._federation.settings
        training = reply.report.training
        if training is None:
            raise BadMessageError("the reply reports no training")
        if training.loss is None and not (settings.sums_securely or settings.uses_dp):
            raise BadMessageError("it reports no training loss")
        plan = self._selection.plan(client)
        training.check(federation.samples(client), plan, self._aggregator.scalars)
        try:
            self._aggregator.check(training.scalars, plan, training.steps)
        except ValueError as error:
            raise BadMessageError(str(error)) from None
        self.by_client[client] = training
        federation.row.clients[client] = {
            **training.details,
            **training.scalars,
            "samples": training.samples,
            "steps": training.steps,
            "train_loss": training.loss,
            "device": reply.report.device,
            **({} if reply.report.epsilon is None else {"epsilon": reply.report.epsilon}),
        }

    def finish(self) -> dict[str, TrainingReport]:
        return self.by_client


class Updates(ReplyReducer[list[str]]):
    """Reduces the step `upload` into two aggregators. `finish` returns whose updates are in them.

    Attributes:
        of_model: The aggregator of the model's tensors.
        of_auxiliary: The aggregator of the auxiliary tensors.
        reports: The reducer of the step `train`, which says what each update counts for.
        unfrozen: The tensors without a gradient that a client has changed all the same.
    """

    def __init__(self, selection: Selection, algorithm: Algorithm) -> None:
        self._selection, self._federation = selection, selection.federation
        self.lost = selection.dropped
        state, layout = self._federation.state, self._federation.roster.first
        only_averaged = *layout.buffers, *layout.averaged
        clients = len(state.progress.clients) - len(self._federation.roles.holdout)
        self.of_model = Aggregator(algorithm, state.model, only_averaged, state.memory, clients)
        expected = algorithm.auxiliary.expected(state.auxiliary)
        self.of_auxiliary = Aggregator(algorithm, expected, expected, {}, clients=1)
        self.reports = TrainingReports(selection, self.of_model)
        self.unfrozen: set[str] = set()
        self._shared = {n: tensor for n, tensor in state.model.items() if n not in layout.private}

    @abstractmethod
    def warm_up_mean(self, clients: list[str], like: Tensors) -> ReplyReducer[Tensors | None]:
        """Return a reducer of the step `warm-up` that hides as much as this one does."""

    @abstractmethod
    def would_suffice_without_simulated_faults(self) -> bool:
        """Tell whether only simulated faults kept the round from having enough clients."""

    def restore(self) -> bool:
        """Take up the round where a killed attempt left it, and tell whether there was one."""
        return False


@dataclass
class _Series:
    """The partial sums of one series of groups, as far as they have come."""

    number: object
    clients: list[tuple[float, Mapping[str, float]]] = field(default_factory=list)
    """The samples and the scalars of each update."""
    sums: Tensors = field(default_factory=dict)
    awaited: int = 0
    """How many of the `clients` are in a sum that is yet to come."""


class PlainUpdates(Updates):
    """Checks each update, and adds it to the aggregators as it comes."""

    def __init__(self, selection: Selection, algorithm: Algorithm) -> None:
        super().__init__(selection, algorithm)
        settings, layout = self._federation.settings, self._federation.roster.first
        self._accepted: list[str] = []
        self._series = _Series(None)
        self._weighing = algorithm.weighing
        self._codec = UploadCodec(
            self._shared,
            weights=self._shared if self.of_model.takes_weights else layout.averaged,
            quantised=settings.quantised(self._shared, (*layout.buffers, *layout.frozen)),
            takes_masks=self.of_model.takes_masks,
            takes_patches=self.of_model.takes_patches,
            optional=frozenset(layout.frozen),
            precision=settings.transfer_precision,
        )

    def summand(self, client: str) -> Summand | None:
        if not self._takes_partial_sums:
            return None
        samples, weighing = self._federation.samples(client), self._weighing
        plan = self._selection.plan(client)
        steps = plan.total_steps(samples)
        if not steps or (scalars := weighing.measure(plan, steps)).keys() != set(weighing.scalars):
            return None
        try:
            normaliser = weighing.normaliser(scalars)
        except ValueError:
            return None
        frozen = self._codec.optional
        return Summand(
            samples=samples,
            steps=steps,
            scalars=scalars,
            tensors=wire.signature({n: t for n, t in self._shared.items() if n not in frozen}),
            weight=weighing.weight(max(samples, self._selection.least_weight), scalars),
            normaliser=normaliser,
            plain=self.of_model.plain,
        )

    @cached_property
    def _takes_partial_sums(self) -> bool:
        """Whether nothing but a plain mean needs the updates, in a large round of a simulation."""
        federation, settings = self._federation, self._federation.settings
        needs_each = (
            federation.shows_updates
            or settings.uses_dp
            or (settings.client_bandwidth and settings.round_timeout)  # Its size can make one late.
            or settings.built_in.clip_norm
            or settings.transfer_precision != "full"
            or self.of_auxiliary.model
            or not self.of_model.takes_sums
        )
        is_large = len(self._selection.chosen) >= _FEWEST_FOR_PARTIAL_SUMS
        is_allowed = federation.network.hosted and federation.state.progress.allows_partial_sums
        return bool(is_allowed) and is_large and not needs_each

    def take(self, client: str, reply: Reply) -> None:
        if wire.SUMMED in reply.content:
            self._take_summed(client, reply)
        else:
            self._take_update(client, reply)
        self._accepted.append(client)

    def _take_summed(self, client: str, reply: Reply) -> None:
        """Count in a client whose update is in a partial sum, which the last of them brings."""
        report, place = self.reports.by_client[client], reply.content[wire.SUMMED]
        if place["series"] != self._series.number:
            self._end_series()
            self._series = _Series(place["series"])
        series = self._series
        series.clients.append((max(report.samples, self._selection.least_weight), report.scalars))
        series.awaited += 1
        if place["number"] != series.awaited:
            raise UnresumableError(_DROPPED_FROM_SUM)
        if total := wire.arrays_in(reply.content).get(PARTIAL_SUM):
            add_partial_sum(series.sums, wire.unpack_model(total))
            series.awaited = 0

    def _end_series(self) -> None:
        if self._series.awaited:
            raise UnresumableError(_DROPPED_FROM_SUM)
        self.of_model.add_sums(self._series.clients, self._series.sums)

    def _take_update(self, client: str, reply: Reply) -> None:
        tensors = self._codec.unpack(reply.content)
        auxiliary = unpack_auxiliary(reply.content, self.of_auxiliary.model)
        chosen, codec = self._federation.settings.built_in, self._codec
        changed_frozen = tensors.keys() & codec.optional
        if changed_frozen and (chosen.clip_norm or chosen.combine != "mean"):
            raise BadMessageError("it has changed a frozen tensor, which no other update bounds")
        if chosen.clip_norm:
            origins = {name: codec.model[name] for name in codec.weights if name in codec.model}
            parameters = codec.model.keys() - self._federation.roster.first.buffers
            tensors = clipped(tensors, origins, parameters, chosen.clip_norm)
        self.unfrozen |= changed_frozen
        report = self.reports.by_client[client]
        samples = max(report.samples, self._selection.least_weight)
        self.of_model.add(samples, tensors, report.scalars)
        if auxiliary:
            self.of_auxiliary.add(samples, auxiliary, report.scalars)

    def finish(self) -> list[str]:
        self._end_series()
        return self._accepted

    def warm_up_mean(self, clients: list[str], like: Tensors) -> ReplyReducer[Tensors | None]:
        return _WeightedMean(self._selection, like)

    def would_suffice_without_simulated_faults(self) -> bool:
        spared = self._selection.count_dropped(Cause.SIMULATED) + self._selection.unavailable
        return len(self._accepted) + spared >= self._federation.settings.min_clients


class _WeightedMean(ReplyReducer[Tensors | None]):
    """Σ n_i s_i / Σ n_i of the clients' statistics s_i, or `None` if no client sent any."""

    def __init__(self, selection: Selection, like: Tensors) -> None:
        self._selection, self._like, self.lost = selection, like, {}
        self._mean: Mean | None = None

    def take(self, client: str, reply: Reply) -> None:
        statistics = unpack_auxiliary(reply.content, self._like)
        self._mean = self._mean or Mean()
        for name, statistic in statistics.items():
            self._mean.add(name, statistic, self._selection.federation.samples(client), 1.0)

    def finish(self) -> Tensors | None:
        self._selection.dropped |= self.lost
        if (mean := self._mean) is None:
            return None
        return in_dtypes_of(self._like, {n: mean.result(n, 1.0, t) for n, t in self._like.items()})
