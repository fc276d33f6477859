"""Reads and encodes a simulation's data, and keeps the last of each for a comparison's next run."""

from collections.abc import Mapping
from pathlib import Path

from strategies.run_settings import RunSettings
from task.common import DataError, RefusalError, SettingsError, Tensor
from task.data.lazy import Inputs
from task.data.named.catalog import DATASETS, load_named
from task.data.samples import REVISION, ReadOptions, Samples
from task.data.spec import DataSpec

Found = Samples | dict[str, Samples]
"""One data set, or one for each client."""


class DataSource:
    def __init__(self, revision: int = REVISION) -> None:
        """`revision` is for the runs that have yet to begin."""
        self.revision = revision
        self._read: tuple[object, Found] | None = None
        self._encoded: tuple[DataSpec, dict[str, tuple[Inputs, Tensor]]] | None = None

    def read(self, settings: RunSettings, revision: int, *, chose_partition: bool) -> Found:
        split = settings.split
        assert split is not None  # Only a simulation has data to divide.
        natural = split.partition == "natural" if chose_partition else None
        options = settings.reading.options(split.client_column)
        # A named data set is read alike by every revision, and its spec records none.
        revision = REVISION if split.dataset in DATASETS else revision
        options = options.model_copy(update={"natural": natural, "revision": revision})
        wanted = split.dataset, split.data_dir, options
        if self._read is None or self._read[0] != wanted:
            self._read = self._encoded = None  # Two data sets may not fit in memory.
            self._read = wanted, _read(*wanted)
        return self._read[1]

    def encode(
        self, holders: Mapping[str, Samples], spec: DataSpec
    ) -> dict[str, tuple[Inputs, Tensor]]:
        """Return the inputs and the labels of each holder of the data that was read last."""
        if self._encoded is None or self._encoded[0] != spec:
            self._encoded = None
            self._encoded = spec, {name: _encode(name, own, spec) for name, own in holders.items()}
        return self._encoded[1]


def _read(dataset: str, data_dir: str, options: ReadOptions) -> Found:
    if dataset in DATASETS:
        return load_named(dataset, Path(data_dir).expanduser())
    from task.data.readers.own import read_own  # Its libraries are slow to import.

    found = read_own(dataset, options)
    if isinstance(found, dict) and any(samples.owners for samples in found.values()):
        raise SettingsError("client-column would be ignored: each client has its own file.")
    return found


def _encode(holder: str, samples: Samples, spec: DataSpec) -> tuple[Inputs, Tensor]:
    try:
        return samples.encode(spec), samples.targets(spec)
    except RefusalError as error:
        raise DataError(f"{holder} cannot take part: {error}.") from None
