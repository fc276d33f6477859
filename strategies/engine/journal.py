"""Keeps a round from its masked sum on, so that a resume goes on with the same survivors."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from task.common.errors import DamagedFileError
from task.common.storage import Tensors, load_tensors, save_tensors

# A checkpoint is written a round late, and a resume may have to take the one before it.
_KEPT = 3


@dataclass(frozen=True)
class Journal:
    folder: Path

    def save(self, round: int, tensors: Tensors, text: str) -> None:
        save_tensors(self._path(round), tensors, {"round": text})
        self._path(round - _KEPT).unlink(missing_ok=True)

    def load(self, round: int) -> tuple[Tensors, str] | None:
        with suppress(DamagedFileError):
            tensors, info = load_tensors(self._path(round))
            return tensors, info["round"]
        return None

    def clear(self) -> None:
        for path in self.folder.glob("sum-*.safetensors"):
            path.unlink()

    def _path(self, round: int) -> Path:
        return self.folder / f"sum-{round:06d}.safetensors"
