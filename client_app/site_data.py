"""A site's own data: summarised for the server, and encoded once per run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import Context

from client_app.node import node_name
from strategies.protocol.messages import TaskConfig
from task.common.errors import RefusalError
from task.common.names import column_key
from task.common.storage import Tensor
from task.data.agreement import Summary
from task.data.client_data import MANIFEST, ClientData, Manifest, read_manifest
from task.data.samples import ReadOptions, Samples
from task.data.splits import own_split


@dataclass(frozen=True)
class SiteData:
    path: Path
    client: str
    options: ReadOptions
    task: TaskConfig
    prepared: Manifest | None
    """Given for a folder from `novalayer partition`, which needs no encoding."""

    @classmethod
    def of(cls, context: Context, task: TaskConfig) -> "SiteData":
        config, options = context.node_config, task.reading
        if "data" not in config:
            raise RefusalError("its --node-config names no data")
        column = column_key(str(config.get("label-column", "")))
        if column:
            options = options.model_copy(update={"label_column": column})
        path = Path(str(config["data"])).expanduser()
        prepared = read_manifest(path) if (path / MANIFEST).exists() else None
        client = (prepared and prepared.client) or node_name(context)
        return cls(path, client, options, task, prepared)

    def summarise(self) -> Summary:
        if self.prepared:
            return Summary(kind="prepared", spec=self.prepared.spec)
        samples, train, _ = self._read()
        return samples.summarise(train)

    def load(self, encoded: Path, *, afresh: bool) -> ClientData:
        """Return the samples, from the folder `encoded` unless they are to be read `afresh`."""
        if self.prepared:
            return ClientData.load(self.path)
        if not afresh and (encoded / MANIFEST).exists():
            return ClientData.load(encoded)
        samples, train, test = self._read()
        spec = self.task.spec
        assert spec is not None  # The server has it before anyone joins.
        labels, inputs = samples.labels.among(spec.classes), samples.encode(spec)
        data = ClientData.of_rows(
            Manifest(client=self.client, spec=spec), inputs, labels, train, test
        )
        data.save(encoded)
        return data

    def _read(self) -> tuple[Samples, Tensor, Tensor]:
        from task.data.readers.own import read_one  # Its libraries are too slow for every message.

        samples, task = read_one(str(self.path), self.options), self.task
        rows = np.arange(len(samples.labels.codes))
        return samples, *own_split(
            samples.is_test, rows, self.client, task.seed, task.test_fraction
        )
