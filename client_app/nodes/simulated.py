"""A simulated client, which finds its samples and keeps its state in the run directory."""

import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context, Message

from client_app.nodes.node import DataNode
from client_app.nodes.tasks import as_scored
from client_app.policy.boundary import Boundary
from client_app.policy.ledger import LEDGER_FOLDER
from client_app.store import FROZEN
from strategies.protocol.batches import POSITION
from strategies.protocol.header import Stamp
from strategies.protocol.messages import DESCRIBE, Instruction, NodeInfo
from strategies.protocol.wire import unpack_header
from task.common import RefusalError
from task.common.names import CLIENTS_FOLDER, SAMPLES_FOLDER
from task.config.training_settings import TrainingSettings
from task.data.sources.client_data import ClientData, StoredClient
from task.federated_task import Client, find_task, read_client_list
from task.task import Task, pooled


class SimulatedNode(DataNode):
    """Acts as the client that the message names, or else as that of its `partition-id`."""

    def __init__(self, message: Message, context: Context, boundary: Boundary) -> None:
        super().__init__(message, context, boundary)
        self.device = self.task.device
        if message.metadata.message_type == DESCRIBE:  # The samples are not laid out yet.
            return
        if self.task.run_directory is None:
            raise RefusalError("the run lists sites, but this federation is a simulation")
        self._stamp = unpack_header(message.content, Instruction).stamp
        self._samples, self._clients, self._frozen = _paths_in(self.task.run_directory, self._stamp)
        named: Any = message.content.get(POSITION)
        self._position = int(named[POSITION] if named else self.name)
        is_task = self.spec.kind == "task"
        self.name = self.client = (self._task_client() if is_task else self._stored).id
        # A worker that was given one GPU, by its number or its UUID, sees it under the index 0.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if visible and "," not in visible and self.device.startswith("cuda"):
            self.device = "cuda"

    def describe(self) -> NodeInfo:
        device = self.device
        if device == "auto":
            from task.training.devices import choose_device

            device = str(choose_device(device))
        return NodeInfo(**self.identity(), device=device)

    def folder(self, run: str) -> Path:
        return self._clients / self.client

    def ledger_folder(self, run: str) -> Path:
        return self.folder(run) / LEDGER_FOLDER

    def frozen_file(self, run: str) -> Path:
        return self._frozen  # One for all the clients.

    def _load_data(self) -> ClientData:
        return self._stored.load(self.spec)

    @cached_property
    def _stored(self) -> StoredClient:
        return StoredClient(self._samples, self._position)

    def _task_client(self) -> Client:
        return self._task_clients[self._position]

    @property
    def _task_clients(self) -> list[Client]:
        return _client_list(self._samples, self._stamp.nonce)

    def _pooled(self, task: Task, settings: TrainingSettings) -> Task:
        if self._position and not settings.holdout_clients:
            return task
        if self.spec.kind == "task":
            everyone: Sequence[Client | StoredClient] = self._task_clients
        else:
            everyone = [StoredClient(self._samples, i) for i in range(self.task.clients)]
        by_id = {client.id: client for client in everyone}
        trainers = settings.trainers_among(by_id)
        if self.client != trainers[0]:
            return task
        return pooled(task, [as_scored(self._task_at(by_id[c]), settings, c) for c in trainers])

    def _task_at(self, client: Client | StoredClient) -> Task:
        if isinstance(client, StoredClient):
            return self._task_of(client.load(self.spec))
        return find_task(self.task.model).for_client(client, self.task.test_fraction)


@lru_cache(maxsize=1)
def _paths_in(run_directory: str, stamp: Stamp) -> tuple[Path, Path, Path]:
    """Find the samples, the clients' folders and the frozen tensors, once in a round."""
    root = Path(run_directory)
    if not (root / SAMPLES_FOLDER).is_dir():
        raise RefusalError(
            f"its worker on {os.uname().nodename} cannot see {root}, which holds the "
            "clients' data and state: on a cluster, `out` must be on a shared file system"
        )
    return root / SAMPLES_FOLDER, root / CLIENTS_FOLDER, root / FROZEN


@lru_cache(maxsize=1)
def _client_list(samples: Path, attempt: str) -> list[Client]:
    """Read the list once in an attempt at a run, and not once for each client."""
    return read_client_list(samples)
