"""Divides a simulation's data among the clients."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from server_app.data_source import DataSource
from server_app.encoding import settle
from strategies.engine.state import id_order
from strategies.run_settings import RunSettings, is_given
from strategies.settings.job import SplitSettings
from strategies.settings.paths import resolve_paths
from task.common import SettingsError, Tensor, derive_rng, log
from task.common.names import client_id, list_few
from task.data import splits
from task.data.client_data import ClientData, Manifest
from task.data.client_file import write_clients
from task.data.lazy import Inputs
from task.data.named.catalog import DATASETS
from task.data.samples import Samples
from task.data.spec import DataSpec


@dataclass(frozen=True)
class _Share:
    holder: str
    train: Tensor
    test: Tensor


@dataclass(frozen=True)
class SplitData:
    settings: RunSettings
    """Resolved in full, now that the data is known."""
    spec: DataSpec
    moved: int
    names: dict[str, str]
    """The clients' names as the data spells them, by id, where the two differ."""
    _shares: dict[str, _Share]
    _encoded: dict[str, tuple[Inputs, Tensor]]

    @classmethod
    def load(cls, given: Mapping[str, object], source: DataSource | None = None) -> "SplitData":
        source = source or DataSource()
        values = resolve_paths(given)
        settings = RunSettings.resolve(values)
        if _split(settings).dataset in DATASETS:  # The ServerApp has another home than this one.
            values |= resolve_paths({"data-dir": _split(settings).data_dir})
        found = source.read(settings, chose_partition=is_given(values, "partition"))
        holders = found if isinstance(found, dict) else {_split(settings).dataset: found}
        moved = 0
        if isinstance(found, dict) or found.owners:
            shares = _natural_shares(holders, settings)
            values = _as_natural(values, len(shares))
        else:
            own_test = found.is_test is not None and _split(settings).dataset not in DATASETS
            values = _filled(values, {"test-set": "central"} if own_test else {})
            shares, moved = _dealt_shares(found, RunSettings.resolve(values))

        trained = {h: [s.train for s in shares.values() if s.holder == h] for h in holders}
        summaries = {h: holders[h].summarise(np.concatenate(trained[h])) for h in holders}
        spec = settle(summaries, settings, chose_model=is_given(values, "model"))
        settings = RunSettings.resolve(values, spec)
        encoded = source.encode(holders, spec)
        _note_unseen(spec, [encoded[share.holder][1][share.train] for share in shares.values()])
        return cls(settings, spec, moved, _real_names(holders), shares, encoded)

    @property
    def ids(self) -> list[str]:
        return list(self._shares)

    @cached_property
    def checksum(self) -> str:
        fingerprints = (data.fingerprint() for _, data in self.clients())
        return hashlib.sha256("".join(fingerprints).encode()).hexdigest()

    def clients(self) -> Iterator[tuple[str, ClientData]]:
        for client, share in self._shares.items():
            manifest = Manifest(client=client, spec=self.spec)
            inputs, labels = self._encoded[share.holder]
            yield client, ClientData.of_rows(manifest, inputs, labels, share.train, share.test)

    def example(self) -> None:
        """The model is tried on blank samples, as it is across sites."""

    def write(self, folder: Path) -> None:
        write_clients(folder, self.clients())


def _note_unseen(spec: DataSpec, targets: list[Tensor]) -> None:
    joined = np.concatenate(targets)
    seen = np.flatnonzero(joined.any(axis=0)) if spec.objective == "multi-label" else joined
    unseen = [spec.classes[label] for label in np.setdiff1d(range(len(spec.classes)), seen)]
    if unseen:
        log.warning("No client has a training sample of the classes %s.", list_few(unseen))


def _real_names(holders: Mapping[str, Samples]) -> dict[str, str]:
    names = [own.owners.names if own.owners else [own.owner] for own in holders.values()]
    known = [name for some in names for name in some if name]
    return {client_id(name): name for name in known if client_id(name) != name}


def _natural_shares(holders: Mapping[str, Samples], settings: RunSettings) -> dict[str, _Share]:
    """Give each client what it brought, held out exactly as it would be at a site."""
    shares = {}
    for holder, samples in holders.items():
        rows = {holder: np.arange(len(samples.labels.codes))}
        if samples.owners:
            order = np.argsort(samples.owners.codes, kind="stable")
            parts = np.split(order, np.bincount(samples.owners.codes).cumsum()[:-1])
            rows = dict(zip(map(client_id, samples.owners.names), parts, strict=True))
        seed, fraction = settings.training.seed, settings.reading.test_fraction
        for client, own in rows.items():
            train, test = splits.own_split(samples.is_test, own, client, seed, fraction)
            shares[client] = _Share(holder, train, test)
    return dict(sorted(shares.items(), key=lambda item: id_order(item[0])))


def _as_natural(values: dict[str, object], clients: int) -> dict[str, object]:
    values = _filled(values, {"partition": "natural", "clients": clients})
    split = _split(RunSettings.resolve(values))
    if split.partition != "natural" or split.clients != clients:
        raise SettingsError(
            f"The data comes divided into {clients} clients, so partition must be natural and "
            f"clients {clients}; got {split.partition} and {split.clients}."
        )
    return values


def _dealt_shares(samples: Samples, settings: RunSettings) -> tuple[dict[str, _Share], int]:
    split, seed, labels = _split(settings), settings.training.seed, samples.labels.codes
    if split.partition == "natural":
        raise SettingsError(
            "partition natural needs a folder or file per client, or a table with client-column."
        )
    rows, central = np.arange(len(labels)), None
    if split.max_samples:
        rows = np.sort(derive_rng(seed, "subset").permutation(rows)[: split.max_samples])
    if split.test_set == "central":
        if samples.is_test is None or not samples.is_test[rows].any():
            raise SettingsError(f"test-set is central, but {split.dataset} has no test set.")
        rows, central = rows[~samples.is_test[rows]], rows[samples.is_test[rows]]

    fraction = settings.reading.test_fraction if central is None else 0
    dealt, moved = split_samples(labels[rows], split, seed, fraction)
    train, test = [rows[own] for own, _ in dealt], [rows[own] for _, own in dealt]
    if central is not None:
        parts = splits.deal_test_set([labels[own] for own in train], labels[central], seed)
        test = [central[part] for part in parts]
    return {str(i): _Share(split.dataset, train[i], test[i]) for i in range(split.clients)}, moved


def split_samples(
    labels: Tensor, split: SplitSettings, seed: int, test_fraction: float
) -> tuple[list[tuple[Tensor, Tensor]], int]:
    """Return each client's training and test rows, and how many were moved to small clients."""
    clients = split.clients
    fewest = 2 if test_fraction else 1
    if len(labels) < fewest * clients:
        raise SettingsError(
            f"{len(labels)} samples are too few for {clients} clients, who need {fewest} each: "
            f"clients can be at most {len(labels) // fewest}."
        )
    rng = derive_rng(seed, "partition")
    moved = 0
    if split.partition == "iid":
        shares = np.array_split(rng.permutation(len(labels)), clients)
    elif split.partition == "dirichlet":
        shares, moved = splits.dirichlet_shares(labels, clients, split.alpha, fewest, rng)
    else:
        shares = splits.few_classes_shares(labels, clients, split.classes_per_client, fewest, rng)
    return [splits.hold_out(rng.permutation(share), test_fraction) for share in shares], moved


def _filled(values: dict[str, object], found: Mapping[str, object]) -> dict[str, object]:
    return values | {name: value for name, value in found.items() if not is_given(values, name)}


def _split(settings: RunSettings) -> SplitSettings:
    assert settings.split is not None  # Only a simulation has data to divide.
    return settings.split
