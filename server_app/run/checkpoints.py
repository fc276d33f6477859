"""Saves the server's whole state after each round, and finds the last one that is sound."""

import gzip
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from server_app.run.directory import RunDirectory
from strategies.engine.state import Progress, RoundMetrics, ServerState
from strategies.settings.schema import Scalar
from task.common.errors import DamagedFileError
from task.common.log import log
from task.common.storage import (
    PARTIAL_SUFFIX,
    Tensors,
    load_tensors,
    save_tensors,
    write_atomically,
    writing,
)

# Clients keep two versions of their state, to match.
_KEPT = 2


@dataclass
class Checkpoint:
    state: ServerState
    settings: dict[str, Scalar]
    metrics: bytearray = field(default_factory=bytearray)
    """The finished rows, as gzip members. `metrics.jsonl` is a view of these."""

    def is_finished(self, rounds: int) -> bool:
        return self.state.progress.round == rounds and self.state.progress.pending is None

    def needs_clients(self, rounds: int) -> bool:
        return not self.is_finished(rounds) or bool(self.state.progress.without_final_model)


def save_checkpoint(
    directory: RunDirectory, checkpoint: Checkpoint, new_rows: Iterable[RoundMetrics] = ()
) -> None:
    """Write the checkpoint with `new_rows` in it, and then show them in `metrics.jsonl`."""
    state, lines = checkpoint.state, _lines(new_rows)
    if lines:
        checkpoint.metrics += gzip.compress(lines, mtime=0)
    tensors = {f"model/{name}": tensor for name, tensor in state.model.items()}
    tensors |= {f"memory/{name}": tensor for name, tensor in state.memory.items()}
    tensors["metrics"] = np.frombuffer(bytes(checkpoint.metrics), np.uint8)
    tensors["ledger"] = np.frombuffer(state.progress.model_dump_json().encode(), np.uint8)
    info = {"settings": checkpoint.settings, "names": list(state.model)}
    path = directory.checkpoints / f"round-{state.progress.round:06d}.safetensors"
    save_tensors(path, tensors, info)
    for old in _newest_first(directory)[_KEPT:]:
        old.unlink(missing_ok=True)
    _append(directory, lines)


def load_checkpoint(
    directory: RunDirectory, verify: Callable[[Checkpoint], None] | None = None
) -> Checkpoint | None:
    """Return the newest sound checkpoint, or `None` if the run has not made one yet.

    `verify` may raise `DamagedFileError` to reject one. Those that were passed over are set
    aside as `.damaged`, unless none is sound: then nothing is changed.
    """
    damaged: dict[Path, DamagedFileError] = {}
    for path in _newest_first(directory):
        try:
            checkpoint = _read(path)
            if verify:
                verify(checkpoint)
        except DamagedFileError as error:
            damaged[path] = error
            continue
        for unusable, cause in damaged.items():
            log.warning("%s Going back to round %d.", cause, checkpoint.state.progress.round)
            unusable.replace(unusable.with_suffix(".damaged"))
        return checkpoint
    if damaged:
        causes = dict.fromkeys(map(str, damaged.values()))
        raise DamagedFileError("\n".join(["No checkpoint can be used.", *causes]))
    if directory.metrics.exists() and directory.metrics.stat().st_size:
        raise DamagedFileError(f"{directory.checkpoints} is missing or empty.")
    return None


def rewind_to(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    """Make the directory agree with `checkpoint`, whatever a kill left half done."""
    write_atomically(directory.metrics, gzip.decompress(checkpoint.metrics))
    for folder in (directory.path, directory.checkpoints):
        for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink(missing_ok=True)


def show_unscored(directory: RunDirectory, row: RoundMetrics) -> None:
    """Add a row to `metrics.jsonl` alone. A resume takes it out, and scores it."""
    _append(directory, _lines([row]))


def save_model(directory: RunDirectory, model: Tensors) -> None:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in model.items()}
    write_atomically(directory.model, safetensors.numpy.save(arrays, {"format": "pt"}))


def _read(path: Path) -> Checkpoint:
    tensors, info = load_tensors(path)
    model = {name: tensors[f"model/{name}"] for name in info["names"]}
    memory = {n.removeprefix("memory/"): t for n, t in tensors.items() if n.startswith("memory/")}
    progress = Progress.model_validate_json(tensors["ledger"].tobytes())
    metrics = bytearray(tensors["metrics"].tobytes())
    return Checkpoint(ServerState(model, memory, progress), info["settings"], metrics)


def _newest_first(directory: RunDirectory) -> list[Path]:
    rounds = {
        path: int(match[1])
        for path in directory.checkpoints.glob("round-*")
        if (match := re.fullmatch(r"round-(\d+)\.safetensors", path.name))
    }
    return sorted(rounds, key=rounds.__getitem__, reverse=True)


def _lines(rows: Iterable[RoundMetrics]) -> bytes:
    return b"".join(row.model_dump_json().encode() + b"\n" for row in rows)


def _append(directory: RunDirectory, lines: bytes) -> None:
    with writing(directory.metrics), directory.metrics.open("ab") as file:
        file.write(lines)
