"""The message handlers. They carry out any algorithm's rule, and hold no maths."""

import gc
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, cached_property, partial
from typing import Any

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.guard import answer, time_limit
from client_app.node import Node, in_ray_worker
from client_app.store import ClientStore
from strategies.algorithm import ClientRule
from strategies.protocol.messages import (
    EVALUATE,
    JOIN,
    TRAIN,
    UPLOAD,
    ClientInfo,
    Instruction,
    Report,
    Result,
    Scores,
    Training,
)
from strategies.protocol.uploads import UploadCodec
from strategies.protocol.wire import (
    HEADER,
    MODEL,
    pack_header,
    pack_model,
    signature,
    unpack_header,
    unpack_model,
)
from strategies.registry import find_algorithm
from strategies.strategy import FederatedStrategy
from task.common.seeds import derive_rng
from task.common.storage import Tensor, Tensors
from task.task import for_validation

FindNode = Callable[[Message, Context], Node]


class Visit:
    """One message at one node."""

    def __init__(self, message: Message, instruction: Instruction, node: Node) -> None:
        self._message, self._instruction, self._node = message, instruction, node
        self._stamp = instruction.stamp
        self._store = ClientStore(node.folder(self._stamp.run))

    def join(self) -> RecordDict:
        node, learner = self._node, self._rule.learner
        profile = ClientInfo(
            name=node.name,
            client=node.client,
            simulated=node.simulated,
            federation_size=node.federation_size,
            samples=learner.samples,
            test_samples=learner.test_samples,
            device=str(learner.device),
            tensors=signature(learner.weights()),
            buffers=learner.layout.buffers,
            private=self._rule.private,
            note=self._rule.describe(),
            label_counts=self._label_counts(),
        )
        return RecordDict({HEADER: pack_header(profile)})

    def train(self) -> RecordDict:
        scores, token = self._scores(), self._stamp.token
        update = self._rule.train()
        self._store.prune(token, self._instruction.keep)
        if update.state is not None:
            self._store.save_state(token, update.state)
        training = Training(
            samples=self._rule.learner.samples,
            steps=update.fit.steps,
            loss=update.fit.loss,
            scalars=update.scalars,
            details=update.details,
            has_state=update.state is not None,
        )
        reply, tensors = self._report(training, scores), self._codec.pack(update.tensors)
        if self._algorithm.two_uploads:
            self._store.park_update(token, _flatten(tensors))
        else:
            reply.update(tensors)
        return reply

    def upload(self) -> RecordDict:
        """Send the parked update. In a deployment this is a new process, which needs no torch."""
        report = Report(stamp=self._stamp, client=self._node.client)
        parked = _unflatten(self._store.take_update(self._stamp.token))
        return RecordDict({HEADER: pack_header(report), **parked})

    def evaluate(self) -> RecordDict:
        reply = self._report(None, self._scores())
        if self._instruction.final:
            shared, last_round = self._rule.model, self._stamp.round - 1
            self._store.save_personal(self._personal or {}, shared, last_round)
            if not self._node.simulated:
                facts = {"round": last_round, "has_global_model": not self._rule.private}
                self._store.save_global(shared, facts | self._node.model_info)
            self._store.prune(self._stamp.token, self._instruction.keep)
            if self._node.tidy_up:
                self._node.tidy_up()
        return reply

    def _scores(self) -> Scores | None:
        rule = self._rule
        if not self._instruction.score or not rule.learner.test_samples:
            return None
        of_global: Result | None
        if rule.private:
            of_global, of_personal = None, self._score(self._personal or rule.model)
        elif self._personal is None:
            of_global = of_personal = self._score(rule.model)
        else:
            both = rule.learner.score_both(rule.model, self._personal, rule.rng("score"))
            of_global, of_personal = (Result(**asdict(score)) for score in both)
        return Scores(
            samples=rule.learner.test_samples, of_global=of_global, of_personal=of_personal
        )

    def _score(self, weights: Tensors) -> Result:
        self._rule.learner.load(weights)
        return Result(**asdict(self._rule.learner.score(self._rule.rng("score"))))

    def _report(self, training: Training | None, scores: Scores | None) -> RecordDict:
        report = Report(
            stamp=self._stamp,
            client=self._node.client,
            device=str(self._rule.learner.device),
            training=training,
            scores=scores,
        )
        return RecordDict({HEADER: pack_header(report)})

    def _label_counts(self) -> tuple[int, ...] | None:
        if self._node.count_labels is None:
            return None
        return self._node.count_labels(self._rule.learner.task)

    @property
    def _codec(self) -> UploadCodec:
        rule = self._rule
        return UploadCodec(
            rule.model,
            of_weights=self._instruction.of_weights,
            halved=rule.settings.halved(rule.model, rule.learner.layout.buffers),
        )

    @cached_property
    def _personal(self) -> Tensors | None:
        return self._rule.personal_model()

    @cached_property
    def _algorithm(self) -> type[FederatedStrategy]:
        return find_algorithm(self._instruction.algorithm)

    @cached_property
    def _rule(self) -> ClientRule[Any]:
        import torch

        from task.training.devices import choose_device
        from task.training.learner import Learner

        node = self._node
        settings = self._algorithm.settings_type.parse(self._instruction.settings)
        state = self._store.load_state(self._instruction.version)
        if node.threads is not None and torch.get_num_threads() != node.threads:
            torch.set_num_threads(node.threads)
        task = node.load_task()
        if share := settings.validation_fraction:
            task = for_validation(
                task, share, derive_rng(settings.seed, "validation", 0, node.client)
            )
        learner = Learner(
            task,
            choose_device(node.device),
            derive_rng(settings.seed, "model"),
            mixed=settings.mixed_precision != "none",
        )
        received = self._message.content.array_records.get(MODEL)
        model = {} if received is None else learner.completed(unpack_model(received))
        return self._algorithm.rule_type(
            settings, learner, node.client, self._stamp.round, model, state
        )


def _flatten(records: dict[str, ArrayRecord]) -> Tensors:
    return {
        f"{key}/{name}": tensor
        for key, record in records.items()
        for name, tensor in unpack_model(record).items()
    }


def _unflatten(tensors: Tensors) -> dict[str, ArrayRecord]:
    groups: dict[str, dict[str, Tensor]] = {}
    for path, tensor in tensors.items():
        key, _, name = path.partition("/")
        groups.setdefault(key, {})[name] = tensor
    return {key: pack_model(group) for key, group in groups.items()}


def handle(
    action: Callable[[Visit], RecordDict],
    find_node: FindNode,
    is_simulated: Callable[[], bool],
    message: Message,
    context: Context,
) -> Message:
    def work() -> RecordDict:
        instruction = unpack_header(message.content, Instruction)
        with time_limit(instruction.seconds):
            return action(Visit(message, instruction, find_node(message, context)))

    name = context.node_config.get("name", context.node_config.get("partition-id"))
    reply = answer(message, work, name=name, simulated=is_simulated())
    if in_ray_worker():
        _collect_garbage()
    return reply


def _collect_garbage() -> None:
    """A worker lives on, and reference cycles would keep each message's models in its memory."""
    gc.collect()
    _freeze(len(sys.modules))


@cache
def _freeze(_modules: int) -> None:
    """After each new import, exempt what is alive, or every collection would walk through it."""
    gc.freeze()


def add_handlers(
    app: ClientApp, find_node: FindNode, is_simulated: Callable[[], bool]
) -> ClientApp:
    actions = {JOIN: Visit.join, TRAIN: Visit.train, UPLOAD: Visit.upload, EVALUATE: Visit.evaluate}
    for message_type, action in actions.items():
        category, _, name = message_type.partition(".")
        register = getattr(app, category)(name or "default")
        register(partial(handle, action, find_node, is_simulated))
    return app
