"""Loads a simulation's clients, and lays their samples out where the workers can read them.

Loading a data set imports torch only for a pretrained model or a user's own, which may need other
inputs.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from server_app.data.encoding import choose_spec_and_check
from server_app.data.splitting import DataCache, read_and_split, split_settings
from server_app.run.directory import RunDirectory
from strategies.run_settings import RunSettings
from task.common import DataError, SettingsError, Tensor, list_few, log
from task.common.in_memory import is_in_memory
from task.common.names import client_id, id_order
from task.config.declarations import is_given
from task.config.paths import resolve_paths
from task.data.checks.findings import Checks
from task.data.schema.revisions import rules_of
from task.data.schema.spec import DataSpec
from task.data.sources.client_data import ClientData, ClientManifest, write_clients
from task.data.sources.files import is_system_file
from task.data.sources.samples import Samples
from task.data.splits.feature_shift import shift_features
from task.federated_task import Client, find_task, write_client_list
from task.task import Task, sample_count


@dataclass(frozen=True)
class SimulatedData:
    """The clients of a simulation, and their samples.

    Attributes:
        settings: Resolved in full, with the defaults that depend on the data.
        spec: The encoding.
        ids: The clients' ids, in order.
        load_client: Maps an id to the client's `ClientData`, or its `Task` under a user's task.
        names: The clients' names as the data spells them, by id, where the two differ.
        checks: What the checks found. `None` for a resumed run and for a user's task.
        moved: How many samples a Dirichlet partition had to move to small clients.
        grouped: Whether some people have several samples.
        task_clients: What a user's task is told of each client. Empty for a data set.

    Examples:
        >>> data = SimulatedData.load({"dataset": "digits", "clients": 3, "partition": "iid"})
        >>> {client: len(own.train[1]) for client, own in data.clients()}
        {'0': 449, '1': 449, '2': 449}
    """

    settings: RunSettings
    spec: DataSpec
    ids: list[str]
    load_client: Callable[[str], ClientData | Task]
    names: dict[str, str]
    checks: Checks | None = None
    moved: int = 0
    grouped: bool = False
    task_clients: list[Client] = field(default_factory=list)

    @staticmethod
    def load(
        given: Mapping[str, object], cache: DataCache | None = None, spec: DataSpec | None = None
    ) -> "SimulatedData":
        """Read, split, check and encode the data that the settings name.

        Args:
            given: The settings that the user gave, by their flat names.
            cache: Spares a comparison from reading the same data for each of its runs.
            spec: The encoding of a run that is resumed, as this release might derive another.
        """
        if given.get("task"):
            return _from_task(given)
        return _from_dataset(given, cache or DataCache(), spec)

    def clients(self) -> Iterator[tuple[str, Any]]:
        """Yield each client's id and what `load_client` gives for it, one client at a time."""
        return ((client, self.load_client(client)) for client in self.ids)

    @cached_property
    def checksum(self) -> str:
        """A digest of every client's samples. Of a user's task, only the counts are known."""
        if self.task_clients:
            counts = [(c, sample_count(t.train), sample_count(t.test)) for c, t in self.clients()]
            text = json.dumps(counts)
        else:
            text = "".join(data.fingerprint() for _, data in self.clients())
        return hashlib.sha256(text.encode()).hexdigest()

    def example(self) -> Task | None:
        """Return a `Task` to try a user's task on. Other models are tried on blank samples."""
        if not self.task_clients:
            return None
        return next((task for _, task in self.clients() if sample_count(task.train)), None)

    def write(self, folder: Path) -> None:
        """Write what the workers need in order to load each client."""
        if self.task_clients:
            write_client_list(folder, self.task_clients)
        else:
            write_clients(folder, self.clients())


def load(
    given: Mapping[str, object], cache: DataCache | None = None, spec: DataSpec | None = None
) -> SimulatedData:
    """Load a run's data as `SimulatedData.load` does, and check the settings that name clients."""
    data = SimulatedData.load(given, cache, spec)
    data.settings.check_clients(data.ids)
    return data


def lay_out(directory: RunDirectory, data: SimulatedData) -> None:
    """Write the samples into the run directory, and record in it what they are."""
    check_unchanged(directory, data)
    clear(directory)
    data.write(directory.samples)
    if data.checks:
        directory.write_checks(data.checks)
    directory.update_info(
        spec=data.spec,
        data_checksum=data.checksum,
        samples_moved=data.moved,
        names=data.names,
        grouped=data.grouped,
    )


def check_unchanged(directory: RunDirectory, data: SimulatedData) -> None:
    """Raise `DataError` if the run in `directory` began with other samples."""
    if directory.info().data_checksum not in (None, data.checksum):
        raise DataError(
            f"The data or its split is not the one that {directory.path} was trained on. "
            "Check the data's files, dataset, data-dir, and the versions in run.json."
        )


def clear(directory: RunDirectory) -> None:
    """Remove the samples, so that a run directory can be shared without them."""
    shutil.rmtree(directory.samples, ignore_errors=True)


def _from_dataset(
    given: Mapping[str, object], cache: DataCache, stored_spec: DataSpec | None
) -> SimulatedData:
    split = read_and_split(given, cache, stored_spec.revision if stored_spec else cache.revision)
    spec, checks = (stored_spec, None) if stored_spec else choose_spec_and_check(split)
    tuned_rate = rules_of(split.revision).has_tuned_rates
    settings = RunSettings.resolve(split.values, spec, tuned_rate=tuned_rate)
    encoded = cache.encode(split.datasets, spec)
    # `load_client` must not refer to `split`, which would keep the unencoded samples in memory.
    rows, dataset_of = split.assignment.rows, split.assignment.dataset_of
    people = {name: samples.people for name, samples in split.datasets.items()}
    raw = {name: samples.raw_rows(spec) for name, samples in split.datasets.items()}
    shift, seed = split_settings(settings).feature_shift, settings.training.seed

    def load_client(client: str) -> ClientData:
        manifest, name = ClientManifest(client=client, spec=spec), dataset_of[client]
        inputs, targets = encoded[name]
        data = ClientData.of_rows(manifest, inputs, targets, *rows[client], people[name], raw[name])
        return shift_features(data, shift, seed)

    _warn_of_unseen_classes(spec, [encoded[dataset_of[c]][1][rows[c].train] for c in rows])
    return SimulatedData(
        settings,
        spec,
        list(rows),
        load_client,
        _spelled_names(split.datasets),
        checks=checks,
        moved=split.assignment.moved,
        grouped=any(own is not None for own in people.values()),
    )


def _warn_of_unseen_classes(spec: DataSpec, train_targets: list[Tensor]) -> None:
    targets = np.concatenate(train_targets)
    has_several = spec.objective in ("multi-label", "segmentation")
    seen = np.flatnonzero(targets.any(axis=0)) if has_several else targets
    unseen = [spec.classes[label] for label in np.setdiff1d(range(len(spec.classes)), seen)]
    if unseen:
        log.warning("No client has a training sample of the classes %s.", list_few(unseen))


def _spelled_names(datasets: Mapping[str, Samples]) -> dict[str, str]:
    names = [
        name
        for samples in datasets.values()
        for name in (samples.owners.names if samples.owners else [samples.owner])
    ]
    return {client_id(name): name for name in names if name and client_id(name) != name}


def _from_task(given: Mapping[str, object]) -> SimulatedData:
    values = resolve_paths(given)
    settings = RunSettings.resolve(values)
    split, seed = split_settings(settings), settings.training.seed
    if is_in_memory(split.dataset):
        raise SettingsError(
            "A task loads its own data. Return the samples from its `data` instead."
        )
    data = Path(split.dataset) if split.dataset else None
    if data and not data.exists():
        raise SettingsError(f"With task, dataset is a path for it to read. There is no {data}.")
    names = {}
    if split.partition == "natural":
        paths = _path_of_each_client(data)
        if is_given(values, "clients") and split.clients != len(paths):
            raise SettingsError(f"clients is {split.clients}, but {data} holds {len(paths)}.")
        values["clients"] = len(paths)
        names = {c: _name_of(path) for c, path in paths.items() if _name_of(path) != c}
        clients = [Client(id=client, data=path, seed=seed) for client, path in paths.items()]
    elif split.partition == "iid":
        count = split.clients
        clients = [
            Client(id=str(i), data=data, index=i, count=count, seed=seed) for i in range(count)
        ]
    else:
        raise SettingsError(
            f"partition cannot be {split.partition}: a task splits its samples itself, by "
            "Client.index. Leave it out, or give natural for a folder or file per client."
        )
    task, by_id = find_task(settings.job.task), {client.id: client for client in clients}
    settings = RunSettings.resolve(values, task.spec())

    def load_client(client: str) -> Task:
        return task.for_client(by_id[client], settings.reading.test_fraction)

    return SimulatedData(
        settings, task.spec(), list(by_id), load_client, names, task_clients=clients
    )


def _path_of_each_client(folder: Path | None) -> dict[str, Path]:
    """Take each of a folder's subfolders as a client, or each file if it has no subfolder."""
    entries = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    entries = [
        path for path in entries if not (is_system_file(path.name) or path.name.startswith("__"))
    ]
    entries = [path for path in entries if path.is_dir()] or entries
    if not entries:
        raise SettingsError("partition natural needs a dataset with a folder or file per client.")
    paths = {client_id(_name_of(path)): path for path in entries}
    if len({client.lower() for client in paths}) < len(entries):
        found = list_few([path.name for path in entries])
        raise SettingsError(f"Two clients in {folder} have the same name: {found}.")
    return {client: paths[client] for client in sorted(paths, key=id_order)}


def _name_of(path: Path) -> str:
    return path.name if path.is_dir() else path.stem
