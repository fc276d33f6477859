"""What the steps need to know about the node that they run on."""

import copy
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context, Message

from client_app.nodes.tasks import (
    as_scored,
    fingerprint_of,
    label_counts,
    model_factory,
    with_class_weights,
)
from client_app.policy.boundary import Boundary
from client_app.policy.ledger import LEDGER_FOLDER
from client_app.policy.signing_keys import KEYS_FOLDER, KeyStore
from client_app.store import FROZEN
from strategies.protocol.messages import NodeInfo, TaskConfig
from strategies.protocol.wire import CONFIG, unpack_header
from task.common import RefusalError
from task.common.names import NAME_PATTERN
from task.config.training_settings import TrainingSettings
from task.data.schema.spec import DataSpec
from task.data.sources.client_data import ClientData
from task.federated_task import Client, find_task
from task.task import Task
from task.training.layout import with_format_1_rules

if TYPE_CHECKING:
    from task.training.learner import Learner


class Node(ABC):
    """The place where a client runs: its name, its device, its folders and its task.

    Attributes:
        name: The site's name, or the client id where there is no site.
        client: The client's id.
        threads: How many threads torch is to use, or `None` to leave that alone.
    """

    threads: int | None = None

    def __init__(self, message: Message, context: Context, boundary: Boundary) -> None:
        self.message, self.boundary, self.config = message, boundary, context.node_config
        name = self.config.get("name", self.config.get("partition-id"))
        if name is None or not re.fullmatch(NAME_PATTERN, str(name)):
            raise RefusalError(
                "its --node-config needs a name or a partition-id, made of letters, digits, "
                ". _ and -"
            )
        self.name = self.client = str(name)
        self.device = str(self.config.get("device", "auto"))
        self._state_dir = self.config.get("state-dir")

    @abstractmethod
    def load_task(self) -> Task:
        """Return the client's model, samples and loss."""

    def client_data(self) -> ClientData:
        """Return the client's encoded samples, for a program."""
        raise RefusalError("a program needs data that novalayer reads, and not a task")

    def task_for(self, settings: TrainingSettings, *, pooled: bool, on_test: bool) -> Task:
        """Return the task with the samples that the run trains on and scores."""
        if pooled:
            raise RefusalError("pooled training needs a simulation of novalayer's own app")
        return as_scored(self.load_task(), settings, self.client, on_test)

    def identity(self) -> dict[str, Any]:
        """Return the fields of the `Identity` that the node introduces itself with."""
        size = self.config.get("num-partitions")
        known = {"name": self.name, "simulated": self.boundary.is_simulation}
        return known | {"federation_size": None if size is None else int(size)}

    @property
    def state_dir(self) -> Path:
        """The folder of all that the node keeps."""
        home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "novalayer"
        return Path(str(self._state_dir or home)).expanduser()

    @property
    def key_store(self) -> KeyStore:
        """The node's keys for secure sums, which outlast its runs."""
        return KeyStore(self.state_dir / KEYS_FOLDER / self.name)

    def folder(self, run: str) -> Path:
        """Return this client's folder for the run with this id."""
        return self.state_dir / run / self.client

    def frozen_file(self, run: str) -> Path:
        """Return where the frozen tensors that the server has sent are kept."""
        return self.folder(run) / FROZEN

    def ledger_folder(self, run: str) -> Path:
        """Return the folder of the privacy ledger. It lies beside the runs, since it spans them."""
        return self.state_dir / LEDGER_FOLDER / self.name

    def sent_config(self) -> str:
        """Return all that the message says of the task and how its data is read."""
        return repr(sorted(self.message.content.config_records.get(CONFIG, {}).items()))

    def fingerprint(self, task: Task) -> str:
        """Return a digest of its samples, or nothing if they cannot be told from others."""
        return fingerprint_of(task)

    def checksum(self, fingerprint: Callable[[], str]) -> str:
        """Identify its samples to the server, where they could change within a run."""
        return ""

    def label_counts(self, task: Task) -> tuple[int, ...] | None:
        """Return the training samples of each class, if those counts may leave the node."""
        return None

    def check(self, learner: "Learner") -> None:  # noqa: B027
        """Try on joining what the server could not. It may spoil the learner's weights."""

    def check_settings(self, settings: TrainingSettings) -> None:  # noqa: B027
        """Refuse settings that its data cannot meet."""

    def finish(self) -> dict[str, Any]:
        """Tidy up after a run, and return what a site stores in order to rebuild the model."""
        return {}


class OwnNode(Node):
    """A node of a user's own Flower app, whose function `load` returns the task."""

    def __init__(
        self,
        message: Message,
        context: Context,
        boundary: Boundary,
        *,
        load: Callable[[Context], Task],
        state_dir: str | Path | None,
        device: str,
    ) -> None:
        super().__init__(message, context, boundary)
        self._context, self._load = context, load
        self.device = str(self.config.get("device", device))
        self._state_dir = self._state_dir or str(state_dir or "")

    def load_task(self) -> Task:
        # A copy, because Flower refuses a change to the run config of its own context.
        context = copy.copy(self._context)
        sent: Any = self.message.content.config_records.get(CONFIG, {})
        context.run_config = {**context.run_config, **sent}
        return self._load(context)


class DataNode(Node):
    """A node of the built-in app. Its task comes from its data and the server's `TaskConfig`."""

    def __init__(self, message: Message, context: Context, boundary: Boundary) -> None:
        self.task = unpack_header(message.content, TaskConfig, CONFIG)
        self.threads = self.task.threads
        super().__init__(message, context, boundary)
        self._data: ClientData | None = None

    @abstractmethod
    def describe(self) -> NodeInfo:
        """Return what the server needs to know before it can settle the run's encoding."""

    @abstractmethod
    def _load_data(self) -> ClientData:
        """Return the client's samples in the run's encoding."""

    @abstractmethod
    def _task_client(self) -> Client:
        """Return what a user's own task is told of this client."""

    @property
    def spec(self) -> DataSpec:
        """The run's encoding."""
        assert self.task.spec is not None  # The server has it before anyone joins.
        return self.task.spec

    def client_data(self) -> ClientData:
        if self.spec.kind == "task":
            return super().client_data()
        self._data = self._data or self._load_data()
        return self._data

    def load_task(self) -> Task:
        if self.spec.kind == "task":
            return find_task(self.task.model).for_client(
                self._task_client(), self.task.test_fraction
            )
        return self._task_of(self.client_data())

    def task_for(self, settings: TrainingSettings, *, pooled: bool, on_test: bool) -> Task:
        task = as_scored(self.load_task(), settings, self.client, on_test)
        if pooled:
            task = self._pooled(task, settings)
        if self.task.reading.revision == 1:
            task = with_format_1_rules(task)
        return with_class_weights(task, self.task.class_weights, self.spec)

    def label_counts(self, task: Task) -> tuple[int, ...] | None:
        return label_counts(task, self.spec)

    def fingerprint(self, task: Task) -> str:
        if self.spec.kind == "task":
            return super().fingerprint(task)
        return self.client_data().fingerprint()

    def _pooled(self, task: Task, settings: TrainingSettings) -> Task:
        raise RefusalError("pooled training needs a simulation")

    def _task_of(self, data: ClientData) -> Task:
        from task.training.batches import crop_and_flip

        model = model_factory(self.task.model, self.spec, self.task.tuning)
        task = Task.of_data(model, data)
        return replace(task, augment=crop_and_flip) if self.task.augment else task
