"""What decides a run's outcome, in a form that shows when it has changed."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from novalayer.comparison.schedule import Cell
from server_app.resuming import CHANGEABLE
from strategies.run_settings import RunSettings
from strategies.settings.paths import CODE_SETTINGS, is_path
from task.common.plugins import file_of


def fingerprint_of(cell: Cell) -> dict[str, Any]:
    """Return the given settings, however they were written, with files named by their content."""
    fixed = cell.settings.keys() - ({*CHANGEABLE, "seed"} - {"dataset"})
    resolved = RunSettings.resolve(cell.settings).flat()
    return {name: _by_content(name, value) for name, value in resolved.items() if name in fixed}


def _by_content(name: str, value: object) -> object:
    text = str(value)
    path = file_of(text) if name in CODE_SETTINGS else None
    if (name == "init-weights" and text) or (name == "dataset" and is_path(text)):
        path = Path(text)
    if path is None or not path.exists():
        return value
    return f"{Path(text).name} (content {_digest(path, path.stat().st_mtime_ns)})"


@cache
def _digest(path: Path, _modified: int) -> str:
    """A folder may hold a million images, so its files count by name and size alone."""
    if path.is_dir():
        files = (file for file in path.rglob("[!.]*") if file.is_file())
        listing = sorted((str(file.relative_to(path)), file.stat().st_size) for file in files)
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
