"""The built-in ClientApp's nodes: a simulated client, and a site with data of its own."""

import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Message

from client_app.node import Node
from client_app.process import PROCESS
from strategies.protocol.messages import DESCRIBE, JOIN, Instruction, TaskConfig
from strategies.protocol.wire import CONFIG, unpack_header
from task.common import RefusalError, Tensor
from task.common.names import CLIENTS_FOLDER, SAMPLES_FOLDER, column_key
from task.data.agreement import Summary
from task.data.client_data import MANIFEST, ClientData, Manifest, read_manifest
from task.data.client_file import StoredClient
from task.data.samples import Samples
from task.data.splits import own_split
from task.task import Task


class DataNode(Node):
    """Builds its task from the server's `TaskConfig` and the samples in `data`."""

    data: ClientData

    def __init__(self, message: Message, context: Context, simulated: bool) -> None:
        self.task = unpack_header(message.content, TaskConfig, CONFIG)
        self.threads = self.task.threads
        super().__init__(message, context, simulated)

    def load_task(self) -> Task:
        from task.training.augment import crop_and_flip

        spec = self.data.manifest.spec
        difference = self.task.spec and self.task.spec.difference(spec)
        if difference:
            raise RefusalError(f"its data does not fit: {difference}")
        train, test = ((spec.model_inputs(x), y) for x, y in (self.data.train, self.data.test))
        model = PROCESS.model_factory(self.task.model, spec, self.task.seed)
        return Task(model, train, test, augment=crop_and_flip if self.task.augment else None)

    def label_counts(self, task: Task) -> tuple[int, ...] | None:
        """Count in the task, whose training samples are fewer if some are set aside to validate."""
        if not self.simulated and self.config.get("share-label-counts") is not True:
            return None
        classes = len(self.data.manifest.spec.classes)
        return tuple(np.bincount(task.train[1], minlength=classes).tolist())


class SimulatedNode(DataNode):
    """Finds its samples, and keeps its state, in the run directory."""

    def __init__(self, message: Message, context: Context, simulated: bool) -> None:
        super().__init__(message, context, simulated)
        self.device = self.task.device
        if message.metadata.message_type == DESCRIBE:  # The samples are not laid out yet.
            return
        if self.task.run_directory is None:
            raise RefusalError("the run lists sites, but this federation is a simulation")
        self._root = Path(self.task.run_directory)
        position = unpack_header(message.content, Instruction).position
        samples = self._root / SAMPLES_FOLDER
        if not samples.is_dir():
            raise RefusalError(
                f"its worker on {os.uname().nodename} cannot see {self._root}, which holds the "
                "clients' data and state: on a cluster, `out` must be on a shared file system"
            )
        self._stored = StoredClient(samples, int(self.name) if position is None else position)
        self.name = self.client = self._stored.id
        # A worker that was given one GPU, by its number or its UUID, sees it under the index 0.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if visible and "," not in visible and self.device.startswith("cuda"):
            self.device = "cuda"

    @cached_property
    def data(self) -> ClientData:  # type: ignore[override]
        assert self.task.spec is not None  # The server has it before anyone joins.
        return self._stored.load(self.task.spec)

    def folder(self, run: str) -> Path:
        return self._root / CLIENTS_FOLDER / self.client


class SiteNode(DataNode):
    """Summarises its data for the server, and encodes it once per run."""

    def __init__(self, message: Message, context: Context, simulated: bool) -> None:
        super().__init__(message, context, simulated)
        if not self.task.model:  # A server that expects a simulation is only asking who is there.
            return
        if "data" not in self.config:
            raise RefusalError("its --node-config names no data")
        reading = self.task.reading
        label = column_key(str(self.config.get("label-column", ""))) or reading.label_column
        self._options = reading.model_copy(update={"label_column": label})
        self._path = Path(str(self.config["data"])).expanduser()
        # A folder from `novalayer partition` needs no encoding.
        self._prepared = read_manifest(self._path) if (self._path / MANIFEST).exists() else None
        self.client = (self._prepared and self._prepared.client) or self.name

    def summarise(self) -> Summary:
        if self._prepared:
            return Summary(kind="prepared", spec=self._prepared.spec)
        samples, train, _ = self._read()
        return samples.summarise(train)

    @cached_property
    def data(self) -> ClientData:  # type: ignore[override]
        if self._prepared:
            return ClientData.load(self._path)
        if self.message.metadata.message_type != JOIN and (self._encoded / MANIFEST).exists():
            return ClientData.load(self._encoded)
        samples, train, test = self._read()
        spec = self.task.spec
        assert spec is not None  # The server has it before anyone joins.
        labels, inputs = samples.labels.among(spec.classes), samples.encode(spec)
        manifest = Manifest(client=self.client, spec=spec)
        data = ClientData.of_rows(manifest, inputs, labels, train, test)
        data.save(self._encoded)
        return data

    def finish(self) -> dict[str, Any]:
        shutil.rmtree(self._encoded, ignore_errors=True)
        spec = self.task.spec and self.task.spec.model_dump(mode="json")
        return {**self.task.export_facts, "label_column": self._options.label_column, "spec": spec}

    @property
    def _encoded(self) -> Path:
        run = unpack_header(self.message.content, Instruction).stamp.run
        return self.folder(run) / SAMPLES_FOLDER

    def _read(self) -> tuple[Samples, Tensor, Tensor]:
        from task.data.readers.own import read_one  # Its libraries are too slow for every message.

        samples = read_one(str(self._path), self._options)
        rows = np.arange(len(samples.labels.codes))
        seed, fraction = self.task.seed, self.task.test_fraction
        return samples, *own_split(samples.is_test, rows, self.client, seed, fraction)
