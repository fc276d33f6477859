"""The files of one comparison. docs/comparing.md describes them."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
from pydantic import BaseModel

from novalayer.compare.design import Cell, Design
from server_app.preparation import CHANGEABLE
from server_app.run_directory import refuse_if_used
from strategies.settings.paths import CODE_SETTINGS
from strategies.settings.run import RunSettings
from task.errors import DamagedFileError, NovalayerError, SettingsError
from task.plugins import file_of
from task.storage import write_json

FORMAT = 1
MANIFEST = "comparison.json"


class Manifest(BaseModel):
    format: int = FORMAT
    design: Design
    begun: dict[str, dict[str, Any]] = {}
    """What each run that has begun learns from: its settings, with digests for its code."""
    failures: dict[str, str] = {}


@dataclass
class ComparisonDirectory:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        file = path.expanduser().resolve() / MANIFEST
        try:
            content = json.loads(file.read_bytes())
            if content["format"] > FORMAT:
                raise NovalayerError(f"{file} has format {content['format']}. Upgrade novalayer.")
            return cls(file.parent, Manifest.model_validate(content))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(f"{file} is damaged: it cannot be parsed.") from error

    @classmethod
    def for_design(cls, path: Path, design: Design) -> Self:
        """Start a comparison, or take over one whose runs `design` continues. Writes nothing."""
        path = path.expanduser().resolve()
        if not (path / MANIFEST).exists():
            refuse_if_used(path)
            return cls(path, Manifest(design=design))
        directory = cls.open(path)
        rounds = directory.design.settings.get("rounds")
        if rounds and "rounds" not in design.settings | design.sweep:
            design = design.overridden({"rounds": rounds})  # New runs go as far as the others.
        directory.manifest.design = design
        for cell in design.cells:
            for seed in design.seed_list:
                directory.check_continues(cell, seed)
        return directory

    @property
    def design(self) -> Design:
        return self.manifest.design

    def run_path(self, cell: Cell, seed: int) -> Path:
        return self.path / "runs" / cell.run_name(seed)

    def has_begun(self, cell: Cell, seed: int) -> bool:
        return (self.run_path(cell, seed) / "run.json").exists()

    def check_continues(self, cell: Cell, seed: int) -> None:
        before = self.manifest.begun.get(cell.run_name(seed))
        if before is None or not self.has_begun(cell, seed):
            return
        now = _essence(cell)
        for name in sorted(before.keys() | now.keys()):
            if before.get(name) != now.get(name):
                old, new = (values.get(name, "(not given)") for values in (before, now))
                raise SettingsError(
                    f"{self.path} holds runs with {name} = {old}, and now it is {new}. "
                    "Change it back, or choose another `out`."
                )

    def begin(self, cell: Cell, seed: int) -> None:
        for other in self.design.seed_list:  # A code file may have been edited in the meantime.
            self.check_continues(cell, other)
        self.manifest.begun[cell.run_name(seed)] = _essence(cell)
        self.manifest.failures.pop(cell.run_name(seed), None)
        self.save()

    def fail(self, cell: Cell, seed: int, cause: str) -> None:
        self.manifest.failures[cell.run_name(seed)] = cause
        self.save()

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not (self.path / MANIFEST).exists():
            self.save()  # First, so that a kill never leaves a folder that is not recognised.
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise NovalayerError(f"Another process is working on {self.path}.") from None
        with lock:
            yield

    def save(self) -> None:
        write_json(self.path / MANIFEST, self.manifest.model_dump(mode="json", by_alias=True))


def _essence(cell: Cell) -> dict[str, Any]:
    """Return the given settings that decide what a cell learns, however they were written."""
    settings = RunSettings.resolve(cell.settings).flat()
    for name in CODE_SETTINGS:
        if (file := file_of(str(settings[name]))) and file.is_file():
            digest = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
            settings[name] = f"{Path(str(settings[name])).name} (content {digest})"
    settings["dataset"] = Path(str(settings["dataset"])).name  # It may have moved.
    free = {*CHANGEABLE, "seed"} - {"dataset"}
    return {n: value for n, value in settings.items() if n in cell.settings and n not in free}
