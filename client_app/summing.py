"""Turns what a client would upload into its part of a secure sum."""

from typing import Any

from client_app.secure_sums import SecureSums
from strategies.algorithm import Algorithm
from strategies.parts.client_rules import ClientRule, Update
from strategies.parts.part import Feature
from strategies.protocol.messages import Instruction
from strategies.secure.vectors import to_vector
from strategies.summands import Summands
from task.common import Tensors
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
        least_weight=instruction.least_weight,
        has_loss=not settings.is_private,
    )
    members, clip_norm = sums.members("updates"), settings.part_choice("clip-norm")
    loss = update.fit.loss if sums.node.withholds_scores(settings) else 0.0
    vector = summands.vector(update, rule.learner.samples, members, clip_norm, loss)
    sums.offer("updates", vector, sum_context(instruction, rule))


def offer_figures(
    sums: SecureSums, instruction: Instruction, rule: ClientRule[Any], figures: Tensors
) -> None:
    weighted = {name: (figure, rule.learner.samples) for name, figure in figures.items()}
    sums.offer(
        "warm-up", to_vector(weighted, sums.members("warm-up")), sum_context(instruction, rule)
    )


def _shared(rule: ClientRule[Any]) -> Tensors:
    left_out = {*rule.private, *rule.learner.frozen}
    return {name: tensor for name, tensor in rule.model.items() if name not in left_out}


def sum_context(instruction: Instruction, rule: ClientRule[Any]) -> bytes:
    """Return a digest of the model and the settings, which a sum's members must share.

    A model that was made to give the others no gradient would show one site's update.
    """
    tensors = _shared(rule) | {f".{name}": tensor for name, tensor in rule.auxiliary.items()}
    frozen = {name: rule.model[name] for name in rule.learner.frozen}
    facts = {"algorithm": instruction.algorithm, "settings": sorted(instruction.settings.items())}
    return bytes.fromhex(checksum(tensors | frozen, facts | {"weight": instruction.least_weight}))
