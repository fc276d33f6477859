"""The message handlers. They carry out any algorithm's parts, and hold no maths."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app import frozen
from client_app.guard import IsSimulated, answer, time_limit
from client_app.joining import client_info
from client_app.node import Node
from client_app.own_scores import log_scores
from client_app.process import PROCESS, in_ray_worker
from client_app.store import GLOBAL, ClientStore, state_and_residual, with_residual
from strategies.aggregator import in_dtypes_of
from strategies.parts.client_rules import ClientRule, Update
from strategies.protocol import wire
from strategies.protocol.messages import Instruction, Report, Scores, TrainingReport
from strategies.protocol.precision import widen
from strategies.protocol.uploads import UploadCodec
from strategies.protocol.wire import Records
from strategies.provisional import algorithm_of
from strategies.registry import find_algorithm
from task.common import Tensor, derive_rng
from task.common.storage import Tensors, save_tensors
from task.objectives.baseline import baseline_tally
from task.objectives.classes import top1_correct
from task.objectives.tallies import Tally
from task.task import Task, is_dataset
from task.training.plan import Score

FindNode = Callable[[Message, Context, bool], Node]
Action = Callable[["Client"], RecordDict]


class Client:
    """One client, while it answers one message."""

    def __init__(self, instruction: Instruction, node: Node) -> None:
        self._records = node.message.content.array_records
        self._instruction, self._stamp, self._node = instruction, instruction.stamp, node
        self._store = ClientStore(node.folder(self._stamp.run))
        self._frozen_file = node.frozen_file(self._stamp.run)
        strategy = find_algorithm(instruction.algorithm)
        self._pools_data = strategy.pools_data
        self._settings = strategy.settings_type.parse(instruction.settings)
        self._algorithm = algorithm_of(strategy, self._settings, at_client=True)

    def join(self) -> RecordDict:
        learner = self.rule.learner
        frozen.restore(learner, self._frozen_file)
        weights = learner.weights()
        self._node.check(learner)
        info = client_info(
            self.rule,
            **self._node.identity(),
            device=str(learner.device),
            tensors=wire.signature(weights),
            frozen_digest=wire.digest(weights, learner.frozen),
            label_counts=self._node.label_counts(learner.task),
            checksum=self._node.checksum(learner.task),
        )
        return RecordDict({wire.HEADER: wire.pack_header(self._node.disclosed(info))})

    def exchange(self) -> RecordDict:
        """Answer one of the round's exchanges."""
        by_name = {exchange.name: exchange for exchange in self._algorithm.exchanges}
        scores = self._scores()
        training, records = by_name[self._instruction.exchange].answer(self)
        return self._reply(training, scores, records)

    def evaluate(self) -> RecordDict:
        reply = self._reply(None, self._scores(), {})
        if self._instruction.final:
            shared, last_round = self.rule.model, self._stamp.round - 1
            self._store.save_personal(self._personal or {}, shared, last_round)
            if not self._node.simulated:
                facts = {"round": last_round, "has_global_model": not self.rule.private}
                save_tensors(self._store.folder / GLOBAL, shared, facts | self._node.finish())
            self._store.prune(self._stamp.token, self._instruction.keep)
        return reply

    def train(self) -> tuple[TrainingReport, Records]:
        rule = self.rule
        update = self._algorithm.encode(self._without_frozen(rule.train()), rule)
        seen = update.fit.steps * self._settings.batch_size
        self._node.check_training(min(rule.learner.samples, seen))
        self._store.prune(self._stamp.token, self._instruction.keep)
        has_state = update.state is not None or bool(update.residual)
        if has_state:
            state = rule.state if update.state is None else update.state
            same = frozen.unchanged(state, rule.model, rule.learner.frozen)
            self._store.save_state(self._stamp.token, with_residual(state, update.residual), same)
        report = TrainingReport(
            samples=rule.learner.samples,
            steps=update.fit.steps,
            loss=update.fit.loss,
            scalars=update.scalars,
            details=update.details,
            has_state=has_state,
        )
        weights = rule.model if self._instruction.of_weights else rule.only_averaged
        halved = self._settings.halved(
            rule.model, (*rule.learner.layout.buffers, *rule.learner.frozen)
        )
        precision = self._settings.transfer_precision
        records = UploadCodec(rule.model, weights, halved, precision=precision).pack(update.tensors)
        if update.auxiliary:
            auxiliary = in_dtypes_of(rule.auxiliary, update.auxiliary)
            records[wire.AUXILIARY] = wire.pack_model(auxiliary)
        return report, records

    def release_figures(self, figures: Tensors, samples: int) -> Records:
        self._node.check_training(samples)
        return {wire.AUXILIARY: wire.pack_model(figures)}

    def _without_frozen(self, update: Update) -> Update:
        if not isinstance(update, Update) or not self.rule.learner.frozen:
            return update
        same = frozen.unchanged(update.tensors, self.rule.model, self.rule.learner.frozen)
        return replace(update, tensors={n: t for n, t in update.tensors.items() if n not in same})

    def hold(self, update: Records) -> None:
        self._store.park_update(self._stamp.token, wire.flatten(update))

    def release(self) -> Records:
        """On a SuperNode this runs in a new process, which needs no torch."""
        update = self._store.take_update(self._stamp.token, keep=not self._node.simulated)
        return wire.unflatten(update)

    @cached_property
    def rule(self) -> ClientRule[Any]:
        import torch

        from task.training.devices import choose_device
        from task.training.learner import Learner

        node, settings = self._node, self._settings
        if node.threads is not None and torch.get_num_threads() != node.threads:
            torch.set_num_threads(node.threads)
        task = node.task_for(settings, pooled=self._pools_data, on_test=self._instruction.on_test)
        device, rng = choose_device(node.device), derive_rng(settings.seed, "model")
        mixed, fast = settings.mixed_precision != "none", settings.fast_paths == "on"
        learner = Learner(task, device, rng, mixed=mixed, fast=fast)
        learner.optimizer_type = self._algorithm.optimizer
        if is_dataset(task.train):  # Only the training batch is known to fit in memory.
            learner.forward_batch = settings.batch_size
        received = {key: wire.unpack_model(record) for key, record in self._records.items()}
        model = {}
        if wire.MODEL in received:
            digest = self._instruction.frozen
            forms = learner.forms()
            widened = {name: widen(t, *forms[name]) for name, t in received[wire.MODEL].items()}
            model = frozen.complete(learner, widened, self._frozen_file, digest)
        version = self._store.newest(self._instruction.unconfirmed) or self._instruction.version
        state, residual = state_and_residual(self._store.load_state(version, model))
        rule_type = self._algorithm.client_rule
        rule = rule_type(settings, learner, node.client, self._stamp.round, model, state)
        rule.residual = residual
        if wire.AUXILIARY in received:
            rule.auxiliary = received[wire.AUXILIARY]
        return rule

    @cached_property
    def _personal(self) -> Tensors | None:
        return self.rule.personal_model()

    def _scores(self) -> Scores | None:
        if not self._instruction.score or not self.rule.learner.test_samples:
            return None
        rule, learner, personal = self.rule, self.rule.learner, self._personal
        shared: Score | None = None
        own: Score | None = None
        if rule.private:
            learner.load(personal or rule.model)
            own = learner.score(rule.rng("score"))
        elif personal is None:
            learner.load(rule.model)
            shared = learner.score(rule.rng("score"))
        else:
            shared, own = learner.score_both(rule.model, personal, rule.rng("score"))
        if learner.objective.name in ("regression", "survival") or _has_own_metrics(learner.task):
            # The score then only steers FLAYER, and is no accuracy.
            shared, own = (score and replace(score, accuracy=None) for score in (shared, own))
        baseline = self._baseline(own or shared) if self._instruction.final else None
        scores = Scores(
            samples=learner.test_samples, of_global=shared, of_personal=own, of_baseline=baseline
        )
        if not self._node.simulated:
            log_scores(scores, self._instruction)
        return self._node.disclosed(scores)

    def _baseline(self, score: Score | None) -> Tally | None:
        task, objective = self.rule.learner.task, self.rule.learner.objective
        if self._pools_data:  # It is the same whatever the algorithm.
            on_test = self._instruction.on_test
            task = self._node.task_for(self._settings, pooled=False, on_test=on_test)
        if not (score and score.tally and task.test) or any(
            map(is_dataset, (task.train, task.test))
        ):
            return None
        train, test = (_as_array(part[1]) for part in (task.train, task.test))
        return baseline_tally(objective, train, test, score.tally)

    def _reply(
        self, training: TrainingReport | None, scores: Scores | None, records: Records
    ) -> RecordDict:
        device = str(self.rule.learner.device) if wire.MODEL in self._records else ""
        stamp, client = self._stamp, self._node.client
        report = Report(stamp=stamp, client=client, device=device, training=training, scores=scores)
        return RecordDict({wire.HEADER: wire.pack_header(report), **records})


def _as_array(targets: Any) -> Tensor:
    """A user's own task may hold tensors, on any device."""
    return targets if isinstance(targets, np.ndarray) else np.array(targets.tolist())


def _has_own_metrics(task: Task) -> bool:
    return task.metrics is not None and task.score is not top1_correct


def _handle(
    action: Action, find_node: FindNode, message: Message, context: Context, simulated: bool
) -> RecordDict:
    instruction = wire.unpack_header(message.content, Instruction)
    try:
        with time_limit(instruction.seconds):
            return action(Client(instruction, find_node(message, context, simulated)))
    finally:
        if in_ray_worker():
            PROCESS.collect_garbage()


def add_handlers(app: ClientApp, find_node: FindNode, is_simulated: IsSimulated) -> ClientApp:
    def handler(action: Action) -> Callable[[Message, Context], Message]:
        return partial(answer, partial(_handle, action, find_node), is_simulated)

    app.query("join")(handler(Client.join))
    app.train()(handler(Client.exchange))
    app.train("upload")(handler(Client.exchange))
    app.evaluate()(handler(Client.evaluate))
    return app
