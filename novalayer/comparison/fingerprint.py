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
    free = {*CHANGEABLE, "seed"} - {"dataset"}
    resolved = RunSettings.resolve(cell.settings).flat()
    fingerprint = {
        n: value for n, value in resolved.items() if n in cell.settings and n not in free
    }
    for name, value in fingerprint.items():
        text = str(value)
        is_data = (name == "init-weights" and text) or (name == "dataset" and is_path(text))
        path = file_of(text) if name in CODE_SETTINGS else Path(text) if is_data else None
        if path and path.exists():
            digest = _digest(path, path.stat().st_mtime_ns)
            fingerprint[name] = f"{Path(text).name} (content {digest})"
    return fingerprint


@cache
def _digest(path: Path, _modified: int) -> str:
    """A folder may hold a million images, so its files count by name and size alone."""
    if path.is_dir():
        files = (file for file in path.rglob("[!.]*") if file.is_file())
        listing = sorted((str(file.relative_to(path)), file.stat().st_size) for file in files)
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
