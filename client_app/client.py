"""One client while it answers one message: what its steps work with, built when first needed."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from client_app import frozen
from client_app.held_out import HeldOut
from client_app.joining import model_client_info
from client_app.nodes.node import DataNode, Node
from client_app.nodes.simulated import SimulatedNode
from client_app.policy.boundary import Disclosure
from client_app.scoring import Models, Scoring
from client_app.secure_sums import Contribution, SecureSums
from client_app.store import HostedStore, state_and_residual, with_residual
from strategies.parts.aggregator import in_dtypes_of
from strategies.parts.client_rules import ClientRule, Update
from strategies.parts.features import Feature
from strategies.protocol import steps, wire
from strategies.protocol.messages import ClientInfo, Instruction, TrainingReport
from strategies.protocol.quantisation import dequantise
from strategies.protocol.steps import Step
from strategies.protocol.uploads import UploadCodec
from strategies.protocol.wire import Records
from strategies.secure_sum.update_vector import UpdateVector
from strategies.strategy import FederatedStrategy, algorithm_of
from task.common import Tensors, derive_rng
from task.common.storage import checksum
from task.config.training_settings import TrainingSettings
from task.task import Task, is_dataset

if TYPE_CHECKING:
    import torch

    from task.training.learner import Learner


class Client(ABC):
    """What every client has, whatever its program: the message, its files and its secure sums."""

    def __init__(
        self,
        instruction: Instruction,
        node: Node,
        settings: TrainingSettings,
        disclosure: Disclosure,
    ) -> None:
        self.instruction, self.stamp, self.node = instruction, instruction.stamp, node
        self.settings, self.disclosure = settings, disclosure
        store_type = HostedStore if isinstance(node, SimulatedNode) else node.boundary.store_type
        self.store = store_type(node.folder(self.stamp.run))
        self.sums = SecureSums(node, instruction, self.store, settings.min_clients)

    def is_asked(self, step: Step) -> bool:
        """Tell whether the message asks for this step."""
        return step.name in self.instruction.steps

    @cached_property
    def scoring(self) -> Scoring:
        """What the message asks of this client's scores."""
        asked, fewest = self.instruction, self.disclosure.fewest_people_in_scores
        return Scoring(self.settings, asked.scoring, asked.is_final, fewest)

    @abstractmethod
    def step_sequences(self) -> list[list[Step]]:
        """List the built-in steps that one message may ask for, each set in its running order."""

    @abstractmethod
    def info(self) -> ClientInfo:
        """Return what the server needs to know when this client joins."""

    @abstractmethod
    def finish(self) -> None:
        """Store what the client keeps of a finished run, and delete its working files."""

    def prepare(self, asked: Sequence[Step]) -> None:  # noqa: B027
        """Do what must precede these steps."""

    def report_fields(self) -> dict[str, Any]:
        """Return what the reply says of the client itself, whatever its steps."""
        return {}

    def _received(self, record: str) -> Tensors:
        records = wire.arrays_in(self.node.message.content)
        return wire.unpack_model(records[record]) if record in records else {}

    def _digest_of_request(
        self, tensors: Tensors, ignored: Collection[str] = (), **facts: object
    ) -> bytes:
        request = {
            "algorithm": self.instruction.algorithm,
            "settings": sorted(
                item for item in self.instruction.settings.items() if item[0] not in ignored
            ),
        }
        return bytes.fromhex(checksum(tensors, request | facts))


class ModelClient(Client):
    """A client that trains a model. It carries out any algorithm's parts, and holds no maths.

    Attributes:
        update: What `train` has given in this message, if it was called.
    """

    def __init__(
        self,
        instruction: Instruction,
        node: Node,
        settings: TrainingSettings,
        disclosure: Disclosure,
        strategy: type[FederatedStrategy],
    ) -> None:
        super().__init__(instruction, node, settings, disclosure)
        self.algorithm, self._pools_data = algorithm_of(strategy, settings), strategy.pools_data
        self._frozen_file = node.frozen_file(self.stamp.run)
        self.update: Update | None = None

    def step_sequences(self) -> list[list[Step]]:
        exchanges = [list(exchange.steps) for exchange in self.algorithm.exchanges]
        with_scores = [self._with_scoring(sequence) for sequence in exchanges]
        others = [steps.EVALUATE], [steps.EVALUATE, steps.FINISH], [steps.BASELINE_HAZARD]
        return [*exchanges, *with_scores, *others]

    def info(self) -> ClientInfo:
        node, learner = self.node, self.rule.learner
        weights = learner.weights()
        self._try_model(learner)
        return model_client_info(
            self.rule,
            **node.identity(),
            device=str(learner.device),
            tensors=wire.signature(weights),
            frozen_digest=frozen.digest(learner, weights, learner.frozen),
            label_counts=node.label_counts(learner.task),
            checksum=node.checksum(lambda: node.fingerprint(learner.task)),
        )

    def finish(self) -> None:
        model, last_round = self.rule.model, self.stamp.round - 1
        own_facts = self.scoring.own_facts(self.models)
        self.store.save_personal(self.personal_model or {}, model, last_round, own_facts)
        facts: dict[str, Any] = {"round": last_round, "has_global_model": not self.rule.private}
        facts |= self.scoring.global_facts()
        self.store.save_global(model, facts | self._privacy_facts() | self.node.finish())
        self.store.prune(self.stamp.token, self.instruction.keep)
        self.sums.forget_earlier()

    def report_fields(self) -> dict[str, Any]:
        has_model = wire.MODEL in self.node.message.content
        return {"device": str(self.rule.learner.device)} if has_model else {}

    @cached_property
    def rule(self) -> ClientRule[Any]:
        """The algorithm's client rule, with this client's learner, state and copy of the model."""
        import torch

        from task.training.devices import choose_device

        node, settings = self.node, self.settings
        if node.threads is not None and torch.get_num_threads() != node.threads:
            torch.set_num_threads(node.threads)
        task = self._task(pooled=self._pools_data)
        device = choose_device(node.device)
        # In a user's own Flower app, each client may have another factory.
        source = node.task if isinstance(node, DataNode) else frozen.source_of(task.model)
        identity = self.stamp.run, self.stamp.attempt, settings.seed, device, source
        build = frozen.held_once(task.model, identity, self._frozen_file)
        learner = self._learner(replace(task, model=build), device)
        learner.optimizer_type = self.algorithm.optimizer
        if is_dataset(task.train):  # Only the training batch is known to fit in memory.
            learner.forward_batch = settings.batch_size
        model = {}
        if wire.MODEL in node.message.content:
            forms = learner.forms()
            sent = {n: dequantise(t, *forms[n]) for n, t in self._received(wire.MODEL).items()}
            model = frozen.complete(learner, sent, self._frozen_file, self.instruction.frozen)
        state, residual = state_and_residual(self.store.load_state(self.instruction.version, model))
        rule_type = self.algorithm.client_rule
        rule = rule_type(settings, learner, node.client, self.stamp.round, model, state)
        rule.residual, rule.auxiliary = residual, self._received(wire.AUXILIARY)
        return rule

    @cached_property
    def personal_model(self) -> Tensors | None:
        """The model that this client would use, or `None` for the global one."""
        return self.scoring.personal_model(self.rule)

    @property
    def models(self) -> Models:
        """The global and the personal model, with the client's own samples."""
        return Models.of_rule(self.rule, self.personal_model, self._own_task)

    @property
    def people(self) -> int:
        """How many people the training samples belong to."""
        groups = self.rule.learner.task.groups
        return self.rule.learner.samples if groups is None else len(np.unique(groups))

    def train(self) -> Update:
        """Run the client rule, and encode its result. Frozen tensors are left out if unchanged."""
        rule, update = self.rule, self.rule.train()
        if isinstance(update, Update) and rule.learner.frozen:
            same = frozen.unchanged(update.tensors, rule.model, rule.learner.frozen)
            update = replace(
                update, tensors={n: t for n, t in update.tensors.items() if n not in same}
            )
        self.update = self.algorithm.encode(update, rule)
        return self.update

    def save_state(self, update: Update) -> None:
        """Store the state for the next round. It counts once the server accepts this one."""
        rule, token = self.rule, self.stamp.token
        self.store.prune(token, self.instruction.keep)
        if _has_state(update):
            state = rule.state if update.state is None else update.state
            same = frozen.unchanged(state, rule.model, rule.learner.frozen)
            self.store.save_state(token, with_residual(state, update.residual), same)

    def training_report(self, update: Update) -> TrainingReport:
        """Return the report on the work behind an update."""
        return TrainingReport(
            samples=self.rule.learner.samples,
            steps=update.fit.steps,
            loss=update.fit.loss,
            scalars=update.scalars,
            details=update.details,
            has_state=_has_state(update),
        )

    def pack(self, update: Update) -> Records:
        """Return an update as it travels outside a secure sum."""
        rule, records = self.rule, self._codec.pack(update.tensors)
        if update.auxiliary:
            like = rule.auxiliary | self.algorithm.auxiliary.expected(rule.auxiliary)
            records[wire.AUXILIARY] = wire.pack_model(in_dtypes_of(like, update.auxiliary))
        return records

    def whole_tensors(self, update: Update) -> Tensors | None:
        """Return an update's tensors, if `pack` would give just those, each whole and exact."""
        return None if update.auxiliary else self._codec.whole_tensors(update.tensors)

    def contribution(self, update: Update, withheld_loss: float, members: int) -> Contribution:
        """Return an update as this client's input to a secure sum among so many `members`."""
        rule, algorithm = self.rule, self.algorithm
        layout = UpdateVector(
            model=self._shared_tensors(),
            buffers=rule.learner.layout.buffers,
            averaged=rule.only_averaged,
            takes_weights=not algorithm.encodes(Feature.CHANGES),
            auxiliary=algorithm.auxiliary.expected(rule.auxiliary),
            weighing=algorithm.weighing,
            least_weight=self.instruction.least_weight,
            has_loss=not self.settings.uses_dp,
        )
        clip_norm = self.settings.built_in.clip_norm
        vector = layout.vector(update, rule.learner.samples, members, clip_norm, withheld_loss)
        return Contribution(vector, self.sum_context())

    def sum_context(self) -> bytes:
        """Return a digest of the model and the settings, which a sum's members must share.

        A model that was made to give the others no gradient would show one site's update.
        """
        rule = self.rule
        tensors = self._shared_tensors() | {f".{n}": t for n, t in rule.auxiliary.items()}
        base = frozen.digest(rule.learner, rule.model, rule.learner.frozen)
        return self._digest_of_request(tensors, weight=self.instruction.least_weight, frozen=base)

    def score(self) -> HeldOut:
        """Score the models on the client's held-out samples."""
        return HeldOut.of(self.rule, self.personal_model, self._own_task, self.scoring)

    @cached_property
    def _own_task(self) -> Task:
        """The task with its own samples, even if it trains on everyone's."""
        return self._task(pooled=False) if self._pools_data else self.rule.learner.task

    @property
    def _codec(self) -> UploadCodec:
        rule, learner, settings = self.rule, self.rule.learner, self.settings
        weights = rule.model if self.instruction.of_weights else rule.only_averaged
        quantised = settings.quantised(rule.model, (*learner.layout.buffers, *learner.frozen))
        return UploadCodec(rule.model, weights, quantised, precision=settings.transfer_precision)

    def _with_scoring(self, sequence: list[Step]) -> list[Step]:
        return [steps.EVALUATE, *sequence]

    def _learner(self, task: Task, device: "torch.device") -> "Learner":
        from task.training.learner import Learner

        settings = self.settings
        return Learner(
            task,
            device,
            partial(derive_rng, settings.seed, "model"),
            mixed=settings.mixed_precision != "none",
            fast=settings.fast_paths == "on",
            share_base=True,
        )

    def _try_model(self, learner: "Learner") -> None:
        self.node.check(learner)

    def _privacy_facts(self) -> dict[str, Any]:
        return {}

    def _task(self, *, pooled: bool) -> Task:
        node = self.node
        with self.disclosure.reading_data():
            task = node.task_for(self.settings, pooled=pooled, on_test=self.instruction.on_test)
        test_fraction = node.task.test_fraction if isinstance(node, DataNode) else None
        return self.scoring.task(task, test_fraction)

    def _shared_tensors(self) -> Tensors:
        left_out = {*self.rule.private, *self.rule.learner.frozen}
        return {name: tensor for name, tensor in self.rule.model.items() if name not in left_out}


def _has_state(update: Update) -> bool:
    return update.state is not None or bool(update.residual)
