"""What goes out: the one way by which a step's result gets into the reply."""

from collections.abc import Callable, Collection
from typing import Any

from flwr.app import RecordDict

from client_app.batches.summing import SumSlot
from client_app.held_out import HeldOut
from client_app.policy.boundary import Disclosure
from client_app.policy.rules import PolicyError
from client_app.secure_sums import Contribution, SecureSums
from strategies.protocol import steps, wire
from strategies.protocol.messages import ClientInfo, Instruction, Report, TrainingReport
from strategies.protocol.scores import ClientScores, ModelScores, SparseStates
from strategies.protocol.sums import Purpose, SumAnswer
from strategies.protocol.wire import Records
from task.common import RefusalError, Tensors, log
from task.metrics.base import MetricValues
from task.metrics.catalog import metric_label, progress_metrics, recalls
from task.metrics.states import OWN


class Outbox:
    """Builds a reply. Of each result it takes what may leave, in the clear or in a secure sum.

    Args:
        sums_securely: Whether the run allows arrays to leave only in a secure sum.
        slot: Where a simulated client may leave its update for its worker's partial sum.
    """

    def __init__(
        self,
        instruction: Instruction,
        client: str,
        disclosure: Disclosure,
        sums: SecureSums,
        sums_securely: bool,
        slot: SumSlot | None = None,
    ) -> None:
        self._instruction, self._client, self._allowed = instruction, client, disclosure
        self._sums, self._sums_securely, self._slot = sums, sums_securely, slot
        self._info: ClientInfo | None = None
        self._fields: dict[str, Any] = {}
        self._records: Records = {}

    def require_people(self, people: int) -> None:
        """Refuse to send an update or a statistic that rests on only so many people."""
        policy = self._allowed.policy
        if policy and people < policy.fewest_samples:
            raise PolicyError(
                "fewest-samples",
                f"its update would rest on fewer than {policy.fewest_samples} samples. If it has "
                "that many, raise batch-size or the local steps",
            )

    def add_info(self, info: ClientInfo, *, may_be_small: bool = False) -> None:
        """Send the facts that the client joins with, but for the counts that are too small.

        A site `may_be_small` where all that follows from its samples leaves in a secure sum.
        """
        told: dict[str, object] = {}
        if policy := self._allowed.policy:
            fewest = policy.fewest_samples
            if info.samples and not may_be_small:
                policy.check_training_size(info.samples)
            if any(0 < count < fewest for count in info.label_counts or ()):
                told["label_counts"] = None  # The total would give away a count that is left out.
            if 0 < info.test_samples < fewest:
                told |= {"test_samples": 0, "has_few_test_samples": True}
            told |= {"fewest_sites": policy.threshold, "shares_histograms": policy.share_histograms}
        if not self._allowed.exact_statistics:
            told |= {"test_samples": 0, "label_counts": None, "checksum": ""}
        self._info = info.model_copy(update=told)

    def add_training(self, report: TrainingReport) -> None:
        """Send a training report, but for the loss and the details if those are withheld."""
        withheld: dict[str, object] = {} if self._allowed.own_scores else {"loss": None}
        withheld |= {} if self._allowed.details else {"details": {}}
        self._fields["training"] = report.model_copy(update=withheld)

    def add_arrays(
        self,
        purpose: Purpose,
        records: Callable[[], Records],
        contribution: Callable[[int], Contribution] | None = None,
    ) -> None:
        """Send arrays: as a `contribution` to a secure sum of so many members, or as `records`."""
        if not self._sums_securely and not self._sums.is_invited(purpose):
            self._records |= records()
        elif contribution is None:
            raise RefusalError("what it was asked for cannot go into a secure sum")
        else:
            self._sums.offer(purpose, contribution(self._sums.members(purpose)))

    def offer_to_sum(self, update: Callable[[], Tensors | None]) -> bool:
        """Offer the update to the worker's partial sum, and tell whether it was accepted."""
        if self._slot is None or self._sums_securely or (tensors := update()) is None:
            return False
        return self._slot.accept(tensors, self._fields.get("training"))

    def add_own_statistics(self, records: Records) -> None:
        """Send statistics of this site alone, such as its column of Table 1, outside any sum."""
        if self._allowed.own_scores:
            self._records |= records

    def add_scores(self, score: Callable[[], HeldOut], sum_context: Callable[[], bytes]) -> None:
        """Call `score`, offer its metric states to an open sum, and send what may leave besides."""
        if not self._allowed.exact_statistics:
            try:
                _log_scores(score().scores, self._instruction)
            except Exception:  # Even whether scoring fails could tell the server of a sample.
                log.exception("Scoring failed.")
            return
        held_out = score()
        if self._allowed.logs_scores:
            _log_scores(held_out.scores, self._instruction)
        purpose = "test-scores" if self._instruction.on_test else "scores"
        is_summed = self._sums.is_invited(purpose)
        if is_summed:
            vector, form = held_out.states_for_sum().to_vector()
            try:
                self._sums.offer(purpose, Contribution(vector, sum_context(), form))
            except RefusalError as refusal:  # It can still train, and tell its own scores.
                log.warning("This site adds nothing to the sum of scores: %s.", refusal)
        self._fields["scores"] = self._own_scores(held_out, is_summed=is_summed)

    def add_sum_answer(self, answer: SumAnswer, records: Records) -> None:
        """Send the answer to a phase of a secure sum, which holds only keys and masked entries."""
        self._fields["answer"] = answer
        self._records |= records

    def content(self, **of_client: Any) -> RecordDict:
        """Return the reply, with the fields that the client gives of itself."""
        header = self._info or Report(
            stamp=self._instruction.stamp,
            client=self._client,
            offers=self._sums.offers,
            **self._fields,
            **of_client,
        )
        return RecordDict({wire.HEADER: wire.pack_header(header), **self._records})

    def _own_scores(self, held_out: HeldOut, *, is_summed: bool) -> ClientScores:
        scores, fewest = held_out.scores, self._allowed.fewest_people_in_scores
        has_enough_people = held_out.people() >= fewest
        if not (self._allowed.own_scores and has_enough_people):
            return ClientScores(
                samples=scores.samples if has_enough_people else 0,
                has_personal_model=scores.has_personal_model,
                higher_is_better=scores.higher_is_better,
            )
        if self._allowed.metric_states:
            state = None if is_summed else SparseStates.of(held_out.states)
            return scores.model_copy(update={"state": state})
        # All the rates together would give the confusion matrix, which is part of the state.
        return _disclosed(held_out, fewest, headlines_only=is_summed or self._sums_securely)


def _disclosed(held_out: HeldOut, fewest: int, *, headlines_only: bool) -> ClientScores:
    """Leave out each statistic that rests on fewer people, such as the AUC with a rare class."""
    scores, has_rare_class = held_out.scores, held_out.has_rare_class

    def told(metrics: MetricValues, rare: Collection[str]) -> MetricValues:
        names = (
            {*progress_metrics(metrics), "accuracy", "auc"} if headlines_only else metrics.keys()
        )
        return {n: value for n, value in metrics.items() if n in names and n not in rare}

    def told_of(model: ModelScores | None, score: Any) -> ModelScores | None:
        if model is None:
            return None
        own = {n.removeprefix(OWN): t for n, t in score.totals.items() if n.startswith(OWN)}
        rare = {n for n, t in own.items() if t.defined * held_out.people() < fewest * t.rows}
        if has_rare_class:
            rare |= model.metrics.keys() - {"accuracy", *own}
        return model.model_copy(update={"metrics": told(model.metrics, rare)})

    # A constant's accuracy is the share of one class, and so tells how rare the others are.
    baseline = None if has_rare_class or not scores.of_baseline else told(scores.of_baseline, ())
    return scores.model_copy(
        update={
            "of_global": told_of(scores.of_global, held_out.shared),
            "of_personal": told_of(scores.of_personal, held_out.own),
            "of_baseline": baseline,
            "p_below_chance": None if has_rare_class else scores.p_below_chance,
        }
    )


def _log_scores(scores: ClientScores, instruction: Instruction) -> None:
    """Write a site's own scores to its own log."""
    parts = []
    for kind, model in (("global", scores.of_global), ("personal", scores.of_personal)):
        if model:
            loss = "not finite" if model.loss is None else f"{model.loss:.4f}"
            parts.append(f"{kind} model: {_headlines(model.metrics) or f'loss {loss}'}")
    if baseline := _headlines(scores.of_baseline or {}):
        parts.append(f"a constant prediction: {baseline}")
    # A round's model is scored when it arrives, with the next round's message.
    when = f"After round {instruction.stamp.round - 1}"
    samples = f"{scores.samples} {'test' if instruction.on_test else 'held-out'} samples"
    log.info("%s, on this site's %s: %s.", when, samples, "; ".join(parts))
    if steps.FINISH.name in instruction.steps and scores.p_below_chance is not None:
        log.warning(
            "The global model is worse than chance here. Check that this site codes the outcome "
            "as the others do."
        )


def _headlines(metrics: MetricValues) -> str:
    values = {metric_label(name): metrics[name] for name in progress_metrics(metrics)}
    values |= {f"recall of {name}": value for name, value in recalls(metrics).items()}
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items() if value is not None)
