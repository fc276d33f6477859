"""A run's results, read from its directory."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from server_app.run.directory import RunDirectory

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a run directory held when it was loaded, whether or not the run had finished.

    Attributes:
        path: The run directory.
        finished: Whether every round has been trained and scored.
        settings: The content of `config.toml`.
        metrics: One dictionary per finished round, as in `metrics.jsonl`.
        classes: The class names, in the order of the model's outputs.
        clients: Each client's `name`, `samples`, `test_samples` and `label_counts`, by id.
    """

    path: Path
    finished: bool
    settings: dict[str, Any] = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    clients: dict[str, dict[str, Any]] = field(repr=False)

    @property
    def global_accuracy(self) -> float | None:
        """In the last round that was scored. `None` if there is no global model."""
        accuracy: float | None = (last_scored(self) or {}).get("global_accuracy")
        return accuracy

    @property
    def personal_accuracy(self) -> float | None:
        """In the last round that was scored."""
        accuracy: float | None = (last_scored(self) or {}).get("personal_accuracy")
        return accuracy

    def model(self, client: str | int | None = None, *, code: str | None = None) -> torch.nn.Module:
        """Return the global model or a client's personal one, on the CPU and in eval mode.

        A model of your own needs `code="file.py:factory"`: a run directory is never imported.
        """
        from novalayer.trained.export import open_model

        trained = open_model(self.path, None if client is None else str(client))
        return trained.learner(code, "cpu").model.eval()


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read the run directory at `path`."""
    directory = RunDirectory.open(Path(path))
    info, rows, settings = directory.info(), directory.rows(), directory.config()
    finished = len(rows) == settings.get("rounds") and directory.model.exists()
    if finished and any(facts.test_samples for facts in info.clients.values()):
        finished = bool(rows[-1]["evaluated"])  # A run that gives up shows its last row unscored.
    return Run(
        path=directory.path,
        finished=finished,
        settings=directory.portable(settings),
        metrics=rows,
        classes=info.spec.classes if info.spec else (),
        clients={client: facts.model_dump() for client, facts in info.clients.items()},
    )


def last_scored(run: Run) -> dict[str, Any] | None:
    return next((row for row in reversed(run.metrics) if row["evaluated"]), None)


def client_accuracies(run: Run, kind: str = "personal") -> dict[str, float]:
    """Return each client's `global` or `personal` accuracy in the last round that was scored."""
    row = last_scored(run) or {"evaluated": []}
    found = {client: row["clients"][client][f"{kind}_accuracy"] for client in row["evaluated"]}
    return {client: accuracy for client, accuracy in found.items() if accuracy is not None}


def held_out_name(run: Run) -> str:
    """Say which samples the run is scored on."""
    return "validation" if run.settings.get("validation-fraction") else "test"
