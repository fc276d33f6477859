"""Splits a data set once per run, and lays each client's share where its worker can read it."""

import hashlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from server_app.run_directory import RunDirectory
from strategies.engine import log
from strategies.settings.job import SplitSettings
from task.client_data import ClientData, Manifest
from task.errors import DataError
from task.partition import Split, split_samples
from task.samples import Dataset
from task.sources.named import DATASETS
from task.storage import write_atomically

_READY = "ready"


@dataclass(frozen=True)
class SplitData:
    dataset: Dataset
    split: Split

    @classmethod
    def load(cls, settings: SplitSettings, seed: int) -> "SplitData":
        dataset = DATASETS[settings.dataset](Path(settings.data_dir).expanduser())
        split = split_samples(
            dataset.labels,
            settings.clients,
            seed=seed,
            partition=settings.partition,
            alpha=settings.alpha,
            classes_per_client=settings.classes_per_client,
            test_fraction=settings.test_fraction,
        )
        if split.moved:
            log.info(
                "No Dirichlet draw gave every client enough samples, so %d were moved from the "
                "largest clients to the smallest.",
                split.moved,
            )
        return cls(dataset, split)

    @property
    def ids(self) -> list[str]:
        return [str(number) for number in range(len(self.split.train))]

    def clients(self) -> Iterator[tuple[str, ClientData]]:
        inputs, labels = self.dataset.inputs, self.dataset.labels
        for client, train, test in zip(self.ids, self.split.train, self.split.test, strict=True):
            manifest = Manifest(client=client, spec=self.dataset.spec)
            parts = ((inputs[rows], labels[rows]) for rows in (train, test))
            yield client, ClientData(manifest, *parts)


def lay_out(directory: RunDirectory, data: SplitData) -> None:
    clear(directory)
    digest = hashlib.sha256()
    for client, share in data.clients():
        share.save(directory.samples / client, durable=False)
        digest.update(share.fingerprint().encode())
    if directory.info().data_checksum not in (None, digest.hexdigest()):
        clear(directory)
        raise DataError(
            f"The data or its split is not the one that {directory.path} was trained on. "
            "Check the data set's files, data-dir, and the versions in run.json."
        )
    directory.update_info(
        spec=data.dataset.spec, data_checksum=digest.hexdigest(), samples_moved=data.split.moved
    )
    write_atomically(directory.samples / f".{_READY}", b"", durable=False)


def is_laid_out(directory: RunDirectory) -> bool:
    return (directory.samples / f".{_READY}").exists()


def clear(directory: RunDirectory) -> None:
    """Remove the samples, so that a run directory can be shared without them."""
    (directory.samples / f".{_READY}").unlink(missing_ok=True)
    shutil.rmtree(directory.samples, ignore_errors=True)
