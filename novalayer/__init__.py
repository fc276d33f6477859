"""Federated learning for clients that differ. The names here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from client_app.custom import build_client_app
    from novalayer.notebook import run
    from novalayer.results import Run, load_run
    from strategies.ditto import Ditto
    from strategies.fedavg import FedAvg
    from strategies.fedavg_ft import FedAvgFT
    from strategies.fednova import FedNova
    from strategies.fedper import FedPer
    from strategies.fedprox import FedProx
    from strategies.flayer import FLAYER
    from strategies.local import Local
    from strategies.selection import Candidate
    from task.definition import Task
    from task.errors import NovalayerError, SettingsError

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
    "FLAYER": "strategies.flayer",
    "Candidate": "strategies.selection",
    "Ditto": "strategies.ditto",
    "FedAvg": "strategies.fedavg",
    "FedAvgFT": "strategies.fedavg_ft",
    "FedNova": "strategies.fednova",
    "FedPer": "strategies.fedper",
    "FedProx": "strategies.fedprox",
    "Local": "strategies.local",
    "NovalayerError": "task.errors",
    "Run": "novalayer.results",
    "SettingsError": "task.errors",
    "Task": "task.definition",
    "build_client_app": "client_app.custom",
    "load_run": "novalayer.results",
    "run": "novalayer.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'novalayer' has no attribute {name!r}")
    from novalayer.clashes import PACKAGES, check_no_clash

    home = _HOMES[name].partition(".")[0]
    check_no_clash(*(PACKAGES if home == __name__ else ("task", "strategies", home)))
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
