"""The steps that a client runs. Each does its work, and puts its result into the `Outbox`."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from flwr.app import RecordDict

from client_app import buffered
from client_app.baseline_hazard import baseline_hazard
from client_app.batches.summing import SumSlot
from client_app.client import Client, ModelClient
from client_app.dp import DpClient
from client_app.nodes.node import Node
from client_app.policy.outbox import Outbox
from client_app.programs.choice import program_client
from client_app.secure_sums import Contribution
from strategies.parts.exchanges import CONSENSUS, WarmingUp
from strategies.programs.program import Program
from strategies.protocol import messages, steps, wire
from strategies.protocol.header import Stamp
from strategies.protocol.messages import Instruction
from strategies.protocol.reasons import BadMessageError
from strategies.protocol.steps import Step
from strategies.registry import find_algorithm_or_program
from strategies.secure_sum.vectors import to_vector
from strategies.strategy import FederatedStrategy
from task.common import RefusalError
from task.config.flat_values import Scalar
from task.config.training_settings import TrainingSettings

_Run = Callable[[Any, Outbox], None]


def run_steps(instruction: Instruction, node: Node, slot: SumSlot | None = None) -> RecordDict:
    """Run the steps that a message asks for, and return the reply's content."""
    given = tuple(instruction.settings.items())
    kind, settings = _algorithm_and_settings(instruction.stamp, instruction.algorithm, given)
    disclosure = node.boundary.admit_run(settings)
    node.check_settings(settings)
    client: Client
    code: dict[Step, _Run]
    if issubclass(kind, Program):
        if settings.uses_dp:
            raise RefusalError("a program's steps add no noise, so it cannot run with dp-epsilon")
        client = program_client(kind, instruction, node, settings, disclosure)
        code = _SHARED_STEPS | client.own_steps()
    else:
        client_type = DpClient if settings.uses_dp else ModelClient
        client = client_type(instruction, node, settings, disclosure, kind)
        code = _SHARED_STEPS | _TRAINING_STEPS

    asked = _find_steps(instruction, node.message.metadata.message_type, client, code)
    is_secure = settings.sums_securely
    outbox = Outbox(instruction, node.client, disclosure, client.sums, is_secure, slot)
    client.prepare(asked)
    for step in asked:
        code[step](client, outbox)
    return outbox.content(**client.report_fields())


@lru_cache(maxsize=1)
def _algorithm_and_settings(
    stamp: Stamp, algorithm: str, given: tuple[tuple[str, Scalar], ...]
) -> tuple[type[FederatedStrategy | Program], TrainingSettings]:
    """Find and parse them once for all the clients that a worker has in the round of `stamp`."""
    kind = find_algorithm_or_program(algorithm)
    return kind, kind.settings_type.parse(dict(given))


def _find_steps(
    instruction: Instruction, message_type: str, client: Client, code: Mapping[Step, _Run]
) -> list[Step]:
    """Return the message's steps in the client's order, if they are a set that it runs together."""
    if message_type == messages.PROGRAM_STEP:
        allowed = [[step] for step in code if step.message_type == message_type]
    else:
        allowed = [[steps.JOIN], [steps.SECURE_SUM], *client.step_sequences()]
    for sequence in allowed:
        has_names = sorted(step.name for step in sequence) == sorted(instruction.steps)
        if has_names and steps.message_type_of(sequence) == message_type:
            return sequence
    names = ", ".join(instruction.steps)[:100]
    raise BadMessageError(f"it has no step `{names}` for this algorithm. A program lists its steps")


def join(client: Client, outbox: Outbox) -> None:
    """Tell the server who this client is."""
    outbox.add_info(client.info())


def warm_up(client: ModelClient, outbox: Outbox) -> None:
    """Send the statistic that the algorithm needs before its first round."""
    rule = client.rule
    assert isinstance(rule, WarmingUp)
    statistic, samples = rule.warm_up()

    def contribution(members: int) -> Contribution:
        vector = to_vector({CONSENSUS: (statistic, rule.learner.samples)}, members)
        return Contribution(vector, client.sum_context())

    outbox.require_people(min(client.people, samples))
    records = {wire.AUXILIARY: wire.pack_model({CONSENSUS: statistic})}
    outbox.add_arrays("warm-up", lambda: records, contribution)


def train(client: ModelClient, outbox: Outbox) -> None:
    """Train by the algorithm's client rule, store the new state, and report the work."""
    update = client.train()
    outbox.require_people(min(client.people, update.fit.steps * client.settings.batch_size))
    client.save_state(update)
    outbox.add_training(client.training_report(update))
    if not client.is_asked(steps.UPLOAD):
        client.store.hold_update(client.stamp.token, wire.flatten(client.pack(update)))


def upload(client: ModelClient, outbox: Outbox) -> None:
    """Send the update: the one just trained, or the one held since this round's first message."""
    update = client.update
    if update is None:  # On a plain SuperNode this is a new process, which need not import torch.
        held = wire.unflatten(client.store.take_update(client.stamp.token))
        is_whole = held.keys() == {wire.VALUES}
        if not (is_whole and outbox.offer_to_sum(lambda: wire.unpack_model(held[wire.VALUES]))):
            outbox.add_arrays("updates", lambda: held)
        return
    if outbox.offer_to_sum(partial(client.whole_tensors, update)):
        return
    withheld_loss = 0.0 if client.disclosure.own_scores else update.fit.loss
    contribution = partial(client.contribution, update, withheld_loss)
    outbox.add_arrays("updates", partial(client.pack, update), contribution)


def evaluate(client: ModelClient, outbox: Outbox) -> None:
    """Score the global and the personal model on the held-out samples, if there are any."""
    if client.rule.learner.test_samples:
        outbox.add_scores(client.score, client.sum_context)


def finish(client: Client, outbox: Outbox) -> None:
    """Store what the client keeps of a finished run, and delete its working files."""
    client.finish()


def secure_sum(client: Client, outbox: Outbox) -> None:
    """Answer one phase of a secure sum."""
    if client.instruction.sum_request is None:
        raise BadMessageError("the message names no phase of a secure sum")
    outbox.add_sum_answer(*client.sums.answer(client.instruction.sum_request))


_SHARED_STEPS: dict[Step, _Run] = {
    steps.JOIN: join,
    steps.SECURE_SUM: secure_sum,
    steps.FINISH: finish,
}
_TRAINING_STEPS: dict[Step, _Run] = {
    steps.WARM_UP: warm_up,
    steps.TRAIN: train,
    steps.TRAIN_FOR_BUFFER: buffered.train,
    steps.RELEASE: buffered.release,
    steps.UPLOAD: upload,
    steps.EVALUATE: evaluate,
    steps.BASELINE_HAZARD: baseline_hazard,
}
