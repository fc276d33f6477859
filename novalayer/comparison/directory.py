"""The files of one comparison. docs/comparing.md describes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
from pydantic import BaseModel

from novalayer.comparison.design import Design
from novalayer.comparison.fingerprint import fingerprint_of
from novalayer.comparison.schedule import Cell, Schedule
from server_app.run.directory import RunDirectory, refuse_if_used
from task.common.errors import DamagedFileError, NovalayerError, SettingsError
from task.common.storage import write_json

FORMAT = 1
MANIFEST = "comparison.json"


class Manifest(BaseModel):
    format: int = FORMAT
    design: Design
    schedule: Schedule
    begun: dict[str, dict[str, Any]] = {}
    """What each run that has begun learns from: its settings, with digests for its files."""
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
            return cls(path, Manifest(design=design, schedule=design.schedule))
        directory = cls.open(path)
        rounds = directory.design.settings.get("rounds")
        if rounds and "rounds" not in design.settings | design.sweep:
            design = design.overridden({"rounds": rounds})  # New runs go as far as the others.
        directory._check_keeps_its_runs(design.schedule)
        directory.manifest.design = design
        directory.manifest.schedule = design.schedule
        directory._check_unchanged()
        return directory

    @property
    def design(self) -> Design:
        return self.manifest.design

    @property
    def schedule(self) -> Schedule:
        return self.manifest.schedule

    def run_path(self, cell: Cell, seed: int) -> Path:
        return self.path / "runs" / cell.run_name(seed)

    def has_begun(self, cell: Cell, seed: int) -> bool:
        return (self.run_path(cell, seed) / "run.json").exists()

    def _check_keeps_its_runs(self, new: Schedule) -> None:
        wanted = {cell.run_name(seed): cell for cell, seed in new.jobs}
        for cell, seed in self.schedule.jobs:
            name = cell.run_name(seed)
            if not self.has_begun(cell, seed) or name in self.manifest.failures:
                continue
            if name not in wanted:
                raise SettingsError(
                    f"{self.path} holds the run {name}, which this comparison leaves out. "
                    "Ask for it as well, delete its folder, or choose another `out`."
                )
            done = len(RunDirectory(self.run_path(cell, seed)).rows())
            if (wanted[name].rounds or done) < done:
                raise SettingsError(f"rounds must be at least {done}, which {name} has done.")

    def _check_unchanged(self) -> None:
        for cell in self.schedule.cells:
            begun = [cell.run_name(s) for s in self.schedule.seeds if self.has_begun(cell, s)]
            now = fingerprint_of(cell) if begun else {}
            for run_name in begun:
                before = self.manifest.begun.get(run_name, now)
                for name in sorted(before.keys() | now.keys()):
                    old, new = before.get(name, "(not given)"), now.get(name, "(not given)")
                    if old != new:
                        raise SettingsError(
                            f"{self.path} holds runs with {name} = {old}, and now it is {new}. "
                            "Change it back, or choose another `out`."
                        )

    def begin(self, cell: Cell, seed: int) -> None:
        self._check_unchanged()  # A file may have been edited since the last run.
        self.manifest.begun[cell.run_name(seed)] = fingerprint_of(cell)
        self.manifest.failures.pop(cell.run_name(seed), None)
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
