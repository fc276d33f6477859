"""Scores a client's models, and decides which scores leave, and how."""

from dataclasses import dataclass
from typing import Any

from client_app.node import Node
from client_app.own_scores import log_scores
from client_app.scores import scores_of, without_histograms
from client_app.secure_sums import SecureSums
from client_app.summing import sum_context
from strategies.parts.client_rules import ClientRule
from strategies.protocol.messages import Instruction
from strategies.protocol.scores import Scores
from strategies.secure.scores import scores_to_vector
from task.common import RefusalError, Tensors, log
from task.task import Task


@dataclass(frozen=True)
class Scoring:
    node: Node
    instruction: Instruction
    sums: SecureSums
    rule: ClientRule[Any]
    own_task: Task
    """The client's own samples, also where the algorithm trains on everyone's."""

    def report(self, personal: Tensors | None) -> Scores | None:
        """Return the scores that go in the reply."""
        node, instruction, settings = self.node, self.instruction, self.rule.settings
        for_baseline = self.own_task if instruction.final else None
        if settings.is_private and not node.simulated:
            try:
                log_scores(scores_of(self.rule, personal, for_baseline), instruction)
            except Exception:  # Whether scoring fails could tell the server of a sample.
                log.exception("Scoring failed.")
            return None
        scores = scores_of(self.rule, personal, for_baseline)
        if not node.simulated:
            log_scores(scores, instruction)
        if policy := node.policy:
            if scores.samples < policy.fewest_samples:
                return None
            if not policy.share_histograms:
                scores = without_histograms(scores, policy.fewest_samples)
        if not settings.sums_scores:
            return scores
        if node.client in instruction.sums.get("scores", ()):
            self._offer(scores)
        return None

    def _offer(self, scores: Scores) -> None:
        if not self.instruction.histograms:
            scores = without_histograms(scores.model_copy(update={"of_baseline": None}), 1)
        try:
            vector, form = scores_to_vector(scores)
        except ValueError as error:
            raise RefusalError(str(error)) from None
        self.sums.offer("scores", vector, sum_context(self.instruction, self.rule), form)
