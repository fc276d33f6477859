"""What a site keeps of each run, and its removal."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from client_app.policy import RUN_ID
from client_app.store import GLOBAL, PERSONAL


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    size: int
    changed: float
    """The time of its newest file."""

    @property
    def has_models(self) -> bool:
        return any(self.folder.glob(f"*/{GLOBAL}"))

    def remove(self, *, models: bool) -> int:
        """Return the bytes freed. Without `models`, what `export` needs stays."""
        if models or not self.has_models:
            shutil.rmtree(self.folder)
            return self.size
        for path in list(self.folder.glob("*/*")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in (GLOBAL, PERSONAL):
                path.unlink()
        return self.size - _measured(self.folder).size


def stored_runs(state_dir: Path) -> list[StoredRun]:
    """Return them with the oldest first."""
    folders = (path for path in state_dir.glob("*") if re.fullmatch(RUN_ID, path.name))
    return sorted(map(_measured, filter(Path.is_dir, folders)), key=lambda run: run.changed)


def _measured(folder: Path) -> StoredRun:
    files = []
    with suppress(FileNotFoundError):  # The site may be pruning it.
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):
                files += [] if path.is_dir() else [path.lstat()]
    changed = max((file.st_mtime for file in files), default=0.0)
    return StoredRun(folder, sum(file.st_size for file in files), changed)
