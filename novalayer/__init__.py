"""Federated learning for clients that differ. The names here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from client_app.custom import build_client_app
    from novalayer.notebook import run
    from novalayer.results import Run, load_run
    from strategies.algorithms.ditto import Ditto
    from strategies.algorithms.fedavg import FedAvg
    from strategies.algorithms.fedavg_ft import FedAvgFT
    from strategies.algorithms.fednova import FedNova
    from strategies.algorithms.fedper import FedPer
    from strategies.algorithms.fedprox import FedProx
    from strategies.algorithms.flayer import FLAYER
    from strategies.algorithms.local import Local
    from strategies.engine.selection import Candidate
    from task.common.errors import NovalayerError, SettingsError
    from task.task import Task

__version__ = "0.1.0"

__all__ = [
    "FLAYER",
    "Candidate",
    "Ditto",
    "FedAvg",
    "FedAvgFT",
    "FedNova",
    "FedPer",
    "FedProx",
    "Local",
    "NovalayerError",
    "Run",
    "SettingsError",
    "Task",
    "build_client_app",
    "load_run",
    "run",
]

# Imported on first use: in a deployment, every message starts a new process.
_HOMES = {
    "FLAYER": "strategies.algorithms.flayer",
    "Candidate": "strategies.engine.selection",
    "Ditto": "strategies.algorithms.ditto",
    "FedAvg": "strategies.algorithms.fedavg",
    "FedAvgFT": "strategies.algorithms.fedavg_ft",
    "FedNova": "strategies.algorithms.fednova",
    "FedPer": "strategies.algorithms.fedper",
    "FedProx": "strategies.algorithms.fedprox",
    "Local": "strategies.algorithms.local",
    "NovalayerError": "task.common.errors",
    "Run": "novalayer.results",
    "SettingsError": "task.common.errors",
    "Task": "task.task",
    "build_client_app": "client_app.custom",
    "load_run": "novalayer.results",
    "run": "novalayer.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'novalayer' has no attribute {name!r}")
    from novalayer.installation import PACKAGES, check_no_clash

    home = _HOMES[name].partition(".")[0]
    check_no_clash(*(PACKAGES if home == __name__ else ("task", "strategies", home)))
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
