"""Keeps checkpoints small where the clients are many: they hold only the records that changed.

All the records are written now and then, to a file with a copy, which later checkpoints name.
"""

import math
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from strategies.runtime.state import ClientRecord
from task.common.errors import DamagedFileError
from task.common.storage import load_tensors, save_tensors

Records = dict[str, ClientRecord]

_AS_JSON = TypeAdapter(Records)
_MOST_IN_A_CHECKPOINT = 500
_KEY = "clients"
_COPIES = 1, 2  # So that the loss of any one file never ends a run.


@dataclass(frozen=True)
class RecordsSnapshot:
    """The records as one checkpoint holds them.

    Attributes:
        changed: Those that go into the checkpoint itself, as a JSON object.
        name: Of the file with the others, if there are any.
        content: What that file is to hold, unless it has been written.
    """

    changed: bytes
    name: str = ""
    content: bytes = b""

    @property
    def info(self) -> dict[str, str]:
        """What the checkpoint's metadata says of the file."""
        return {_KEY: self.name} if self.name else {}

    def write(self, folder: Path) -> None:
        """Write the file, if it is new."""
        for path in _paths(folder, self.name) if self.content else ():
            save_tensors(path, {_KEY: np.frombuffer(self.content, np.uint8)})

    def delete_unused(self, folder: Path, checkpoints: Iterable[Path]) -> None:
        """After a new file, delete those that none of the `checkpoints` names."""
        if not self.content:
            return
        used = set()
        for checkpoint in checkpoints:
            with suppress(DamagedFileError):
                used |= set(_paths(folder, load_tensors(checkpoint)[1].get(_KEY, "")))
        for path in set(folder.glob(f"{_KEY}-*.safetensors")) - used:
            path.unlink(missing_ok=True)


class RecordFiles:
    """Notes which records change, and decides when they are all written again."""

    def __init__(self) -> None:
        self._name, self._count = "", 0
        self._changed: set[str] = set()
        # The JSON of those that have changed since the file, so that each is converted only once.
        self._entries: dict[str, bytes] = {}

    def snapshot(self, records: Records) -> RecordsSnapshot:
        """Return what the next checkpoint needs of the `records`."""
        if len(records) <= _MOST_IN_A_CHECKPOINT:
            return RecordsSnapshot(_AS_JSON.dump_json(records))
        # With 50 changes a round, this limit makes the two kinds of writing take about as long.
        is_short = len(self._entries) + len(self._changed) <= 10 * math.isqrt(len(records))
        if len(records) == self._count and is_short:
            for client in sorted(self._changed):
                self._entries[client] = _json_of({client: records[client]})[1:-1]
            self._changed.clear()
            return RecordsSnapshot(b"{%s}" % b",".join(self._entries.values()), self._name)
        if len(records) != self._count:
            for client, record in records.items():
                record.watch(self._changed, client)
        self._name, self._count = secrets.token_hex(4), len(records)
        self._changed.clear()
        self._entries.clear()
        return RecordsSnapshot(b"{}", self._name, _json_of(records))


def _json_of(records: Records) -> bytes:
    return _AS_JSON.dump_json(records, exclude_defaults=True)


def read_records(folder: Path, info: Mapping[str, Any]) -> Records:
    """Return the records in the file that a checkpoint's `info` names, if it names one."""
    if _KEY not in info:
        return {}
    paths = _paths(folder, info[_KEY])
    for path in paths:
        with suppress(DamagedFileError):
            return _AS_JSON.validate_json(load_tensors(path)[0][_KEY].tobytes())
    raise DamagedFileError(f"{paths[0]} and its copy are missing or damaged.")


def _paths(folder: Path, name: str) -> list[Path]:
    return [folder / f"{_KEY}-{name}-{copy}.safetensors" for copy in _COPIES]
