"""What DP-SGD has spent on one site's data, across all its runs."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from client_app.policy import Budget, PolicyError
from task.common import RefusalError, write_atomically
from task.common.storage import writing
from task.training.private.accountant import Charge, epsilon_of

LEDGER_FOLDER = "privacy"


class _Entries(BaseModel):
    format: int = 1
    runs: dict[str, dict[str, Charge]] = {}
    """Each fit is under a digest of its noise's key, so one that is repeated is charged once."""
    readings: list[str] = []


@dataclass(frozen=True)
class Ledger:
    folder: Path

    def secret(self) -> bytes:
        """Return what all this site's noise and batches are derived from."""
        with self._locked():
            if not self._secret_file.exists():
                self._write(self._read())
                write_atomically(self._secret_file, secrets.token_bytes(32), mode=0o600)
            secret = self._secret_file.read_bytes()
        if len(secret) != 32:
            raise RefusalError("the secret of its privacy ledger is damaged")
        return secret

    def allows_reading(self, digest: str, most: int) -> bool:
        """Record a way to read the data before it is tried, unless there are so many already."""
        with self._locked():
            entries = self._read()
            if digest not in entries.readings and len(entries.readings) < most:
                entries.readings.append(digest)
                self._write(entries)
        return digest in entries.readings

    def runs(self) -> dict[str, list[Charge]]:
        return {run: list(fits.values()) for run, fits in self._read().runs.items()}

    def check(self, more: list[Charge], budget: Budget) -> None:
        spent = [charge for charges in self.runs().values() for charge in charges]
        total = epsilon_of([*spent, *more], budget.delta)
        if total > budget.epsilon:
            before = epsilon_of(spent, budget.delta)
            raise PolicyError(
                "dp-budget",
                f"its ε would rise from {before:.3g} to {total:.3g}, and {budget.epsilon:g} is "
                "all that it allows",
            )

    def charge(self, run: str, fits: Mapping[str, Charge], budget: Budget | None) -> list[Charge]:
        """Put the fits on disk, or refuse them all. Returns all that the run has been charged."""
        with self._locked():
            entries = self._read()
            own = entries.runs.setdefault(run, {})
            new = {key: charge for key, charge in fits.items() if key not in own}
            if new:
                if budget:
                    self.check(list(new.values()), budget)
                own |= new
                self._write(entries)
        return list(own.values())

    def _read(self) -> _Entries:
        if not self._file.exists() and not self._secret_file.exists():
            return _Entries()
        try:
            return _Entries.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            raise RefusalError(
                f"its privacy ledger is missing or damaged; restore {self._file.name} in "
                f"STATE-DIR/{LEDGER_FOLDER}"
            ) from None

    def _write(self, entries: _Entries) -> None:
        write_atomically(self._file, entries.model_dump_json().encode())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            yield

    @property
    def _file(self) -> Path:
        return self.folder / "ledger.json"

    @property
    def _secret_file(self) -> Path:
        return self.folder / "secret"
