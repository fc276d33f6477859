"""Turns what a client would upload into its part of a secure sum."""

from typing import Any

from client_app.scores import without_histograms
from client_app.secure_sums import SecureSums
from strategies.algorithm import Algorithm
from strategies.parts.client_rules import ClientRule, Update
from strategies.parts.part import Feature
from strategies.protocol.messages import Instruction, Scores
from strategies.secure.scores import scores_to_vector
from strategies.secure.vectors import to_vector
from strategies.summands import Summands
from task.common import RefusalError, Tensors
from task.common.storage import checksum


def offer_update(
    sums: SecureSums,
    instruction: Instruction,
    rule: ClientRule[Any],
    algorithm: Algorithm,
    update: Update,
) -> None:
    settings = rule.settings
    summands = Summands(
        model=_shared(rule),
        buffers=rule.learner.layout.buffers,
        averaged=rule.only_averaged,
        takes_weights=not algorithm.encodes(Feature.CHANGES),
        auxiliary=algorithm.auxiliary.expected(rule.auxiliary),
        weighing=algorithm.weighing,
        has_loss=settings.sums_scores and not settings.is_private,
    )
    members, clip_norm = sums.members("updates"), settings.part_choice("clip-norm")
    vector = summands.vector(update, rule.learner.samples, members, clip_norm)
    sums.offer("updates", vector, _context(instruction, rule))


def offer_figures(
    sums: SecureSums, instruction: Instruction, rule: ClientRule[Any], figures: Tensors
) -> None:
    weighted = {name: (figure, rule.learner.samples) for name, figure in figures.items()}
    sums.offer("warm-up", to_vector(weighted, sums.members("warm-up")), _context(instruction, rule))


def offer_scores(
    sums: SecureSums, instruction: Instruction, rule: ClientRule[Any], scores: Scores
) -> None:
    """If one member keeps its histograms, all must. So too with the baseline that it may keep."""
    if not instruction.histograms:
        scores = without_histograms(scores.model_copy(update={"of_baseline": None}), 1)
    try:
        vector, form = scores_to_vector(scores)
    except ValueError as error:
        raise RefusalError(str(error)) from None
    sums.offer("scores", vector, _context(instruction, rule), form)


def _shared(rule: ClientRule[Any]) -> Tensors:
    left_out = {*rule.private, *rule.learner.frozen}
    return {name: tensor for name, tensor in rule.model.items() if name not in left_out}


def _context(instruction: Instruction, rule: ClientRule[Any]) -> bytes:
    """A model that was made to give the others no gradient would show one site's update."""
    tensors = _shared(rule) | {f".{name}": tensor for name, tensor in rule.auxiliary.items()}
    frozen = {name: rule.model[name] for name in rule.learner.frozen}
    facts = {"algorithm": instruction.algorithm, "settings": sorted(instruction.settings.items())}
    return bytes.fromhex(checksum(tensors | frozen, facts))
