"""Saves the server's whole state after each round, and finds the last one that is sound."""

import gzip
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from server_app.run.client_records import RecordFiles, read_records
from server_app.run.directory import RunDirectory
from strategies.runtime.round_metrics import RoundMetrics
from strategies.runtime.state import Progress, ServerState
from task.common import Tensors, log, storage, write_atomically
from task.common.buffers import unchanging
from task.common.errors import DamagedFileError
from task.config.flat_values import Scalar

# Clients keep two versions of their state, to match.
_KEPT = 2
# Two copies, so that the loss of any one file never ends a run.
_FROZEN_FILES = ("frozen-1.safetensors", "frozen-2.safetensors")

Verify = Callable[["Checkpoint"], None]


@dataclass
class Checkpoint:
    """All that the server needs in order to go on after a round."""

    state: ServerState
    settings: dict[str, Scalar]
    metrics: bytearray = field(default_factory=bytearray)
    """The finished rows, as gzip members. `metrics.jsonl` is a view of these."""
    set_aside: frozenset[str] = frozenset()
    """The model's frozen tensors, which are written once and not with every round."""
    records: RecordFiles = field(default_factory=RecordFiles)

    def is_finished(self, rounds: int) -> bool:
        """Tell whether a run of so many `rounds` has done and scored them all, or stopped."""
        progress = self.state.progress
        return (progress.round == rounds or progress.stopped_early) and progress.pending is None

    def needs_clients(self, rounds: int) -> bool:
        """Tell whether there are rounds left, or clients that still lack the final models."""
        return not self.is_finished(rounds) or bool(self.state.progress.without_final_model)


def save_checkpoint(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    """Write a checkpoint now."""
    snapshot(directory, checkpoint, ())()


def set_frozen_aside(
    directory: RunDirectory, checkpoint: Checkpoint, frozen: Collection[str]
) -> None:
    """Write the model's `frozen` tensors to files of their own, unless those hold them already."""
    if not frozen:
        return
    stored = _read_frozen(directory.checkpoints)
    tensors = stored or {name: checkpoint.state.model[name] for name in frozen}
    for name in _FROZEN_FILES:
        try:
            storage.load_tensors(directory.checkpoints / name)
        except DamagedFileError:
            storage.save_tensors(directory.checkpoints / name, tensors)
    # The model's code may have unfrozen some of the stored ones before a resume.
    checkpoint.set_aside = frozenset(tensors) & set(frozen)


def snapshot(
    directory: RunDirectory, checkpoint: Checkpoint, new_rows: Sequence[RoundMetrics]
) -> Callable[[], None]:
    """Copy the checkpoint with `new_rows`, and return a function that writes it and the rows."""
    state, lines = checkpoint.state, _lines(new_rows)
    if lines:
        checkpoint.metrics += gzip.compress(lines, mtime=0)
    frozen = checkpoint.set_aside.difference(state.progress.unfrozen)
    groups = {
        "model": {name: t for name, t in state.model.items() if name not in frozen},
        "memory": state.memory,
        "auxiliary": state.auxiliary,
        "best": {name: t for name, t in state.best_model.items() if name not in frozen},
        "best-auxiliary": state.best_auxiliary,
    }
    tensors = {
        f"{key}/{n}": unchanging(t) for key, group in groups.items() for n, t in group.items()
    }
    tensors["metrics"] = np.frombuffer(bytes(checkpoint.metrics), np.uint8)
    # The stored key "ledger" holds the `Progress`. It is not the privacy ledger.
    records = checkpoint.records.snapshot(state.progress.clients)
    others = state.progress.model_dump_json(exclude={"clients"}).encode()
    ledger = b'{"clients":%s,%s' % (records.changed, others.removeprefix(b"{"))
    tensors["ledger"] = np.frombuffer(ledger, np.uint8)
    info = {"settings": checkpoint.settings, "names": list(state.model), **records.info}
    path = directory.checkpoints / f"round-{state.progress.round:06d}.safetensors"

    def write() -> None:
        records.write(directory.checkpoints)
        storage.save_tensors(path, tensors, info)
        for old in _newest_first(directory)[_KEPT:]:
            old.unlink(missing_ok=True)
        records.delete_unused(directory.checkpoints, _newest_first(directory))
        append_rows(directory, new_rows)

    return write


def recover_checkpoint(directory: RunDirectory, verify: Verify | None = None) -> Checkpoint | None:
    """Return the newest sound checkpoint, and set newer ones aside. It needs the run's lock."""
    checkpoint = load_checkpoint(directory, verify)
    for path in _newest_first(directory):
        if checkpoint and _round_of(path) > checkpoint.state.progress.round:
            path.replace(path.with_suffix(".damaged"))
    return checkpoint


def load_checkpoint(directory: RunDirectory, verify: Verify | None = None) -> Checkpoint | None:
    """Return the newest sound checkpoint, or `None` if there is none yet. It changes no file.

    `verify` may raise `DamagedFileError` to reject one.
    """
    damaged: list[str] = []
    for path in _newest_first(directory):
        try:
            checkpoint = _read(path)
            if verify:
                verify(checkpoint)
        except DamagedFileError as error:
            damaged.append(str(error))
            continue
        for cause in damaged:
            log.warning("%s Going back to round %d.", cause, checkpoint.state.progress.round)
        return checkpoint
    if damaged:
        raise DamagedFileError("\n".join(["No checkpoint can be used.", *dict.fromkeys(damaged)]))
    if directory.metrics.exists() and directory.metrics.stat().st_size:
        raise DamagedFileError(f"{directory.checkpoints} is missing or empty.")
    return None


def rewind_to(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    """Make the directory agree with `checkpoint`, whatever a kill left half done."""
    write_atomically(directory.metrics, gzip.decompress(checkpoint.metrics))
    for folder in (directory.path, directory.checkpoints):
        for partial in folder.glob(f".*{storage.PARTIAL_SUFFIX}"):
            partial.unlink(missing_ok=True)


def append_rows(directory: RunDirectory, rows: Iterable[RoundMetrics]) -> None:
    """Add rows to `metrics.jsonl`. A resume takes out any that no checkpoint holds."""
    with storage.writing(directory.metrics), directory.metrics.open("ab") as file:
        file.write(_lines(rows))


def save_results(directory: RunDirectory, state: ServerState) -> None:
    """Write the model and the outcome of a run that has finished."""
    model = storage.to_safetensors(state.kept_model, "pt", key="format")
    write_atomically(directory.model, model)
    if state.progress.outcome:
        write_atomically(directory.result, state.progress.outcome.model_dump_json().encode())


def _read(path: Path) -> Checkpoint:
    tensors, info = storage.load_tensors(path)

    def group(prefix: str) -> Tensors:
        return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

    stored, frozen = group("model/"), {}
    if len(stored) < len(info["names"]):
        frozen = _read_frozen(path.parent)
        if not frozen.keys() >= set(info["names"]) - stored.keys():
            raise DamagedFileError(
                f"{path.parent / _FROZEN_FILES[0]} and its copy are missing or damaged."
            )
    model = {name: (stored if name in stored else frozen)[name] for name in info["names"]}
    progress = Progress.model_validate_json(tensors["ledger"].tobytes())
    progress.clients = read_records(path.parent, info) | progress.clients
    state = ServerState(model, group("memory/"), progress, group("auxiliary/"))
    state.best_auxiliary = group("best-auxiliary/")
    best = frozen | group("best/")
    state.best_model = {name: best[name] for name in model if progress.best}
    return Checkpoint(state, info["settings"], bytearray(tensors["metrics"].tobytes()))


def _read_frozen(folder: Path) -> Tensors:
    for name in _FROZEN_FILES:
        with suppress(DamagedFileError):
            return storage.load_tensors(folder / name)[0]
    return {}


def _newest_first(directory: RunDirectory) -> list[Path]:
    paths = directory.checkpoints.glob("round-*.safetensors")
    whole = (path for path in paths if re.fullmatch(r"round-\d+", path.stem))
    return sorted(whole, key=_round_of, reverse=True)


def _round_of(path: Path) -> int:
    return int(path.stem.removeprefix("round-"))


def _lines(rows: Iterable[RoundMetrics]) -> bytes:
    return b"".join(row.model_dump_json().encode() + b"\n" for row in rows)
