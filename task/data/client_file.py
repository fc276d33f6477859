"""All of a simulation's clients in two files, from which a worker reads one client's part."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy

from task.common.storage import writing
from task.data.client_data import ClientData, Manifest
from task.data.spec import DataSpec

_SAMPLES, _INDEX = "samples.bin", "index.npy"
_ENTRY = np.dtype([("client", "S64"), ("start", np.int64), ("size", np.int64)])


def write_clients(folder: Path, clients: Iterable[tuple[str, ClientData]]) -> None:
    """Write each client's samples as safetensors, one after another."""
    entries = []
    with writing(folder / _SAMPLES):
        folder.mkdir(exist_ok=True)
        with (folder / _SAMPLES).open("wb") as file:
            for client, data in clients:
                start = file.tell()
                entries.append((client, start, file.write(safetensors.numpy.save(data.tensors()))))
        np.save(folder / _INDEX, np.array(entries, _ENTRY))


class StoredClient:
    """The client at one `position` in the files."""

    def __init__(self, folder: Path, position: int) -> None:
        self._path = folder / _SAMPLES
        client, self._start, self._size = np.load(folder / _INDEX, mmap_mode="r")[position].item()
        self.id: str = client.decode()

    def load(self, spec: DataSpec) -> ClientData:
        with self._path.open("rb") as file:
            file.seek(self._start)
            tensors = safetensors.numpy.load(file.read(self._size))
        return ClientData.of_tensors(Manifest(client=self.id, spec=spec), tensors, self._path)
