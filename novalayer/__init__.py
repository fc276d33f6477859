"""Federated learning for clients that differ. The names here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from client_app.custom import build_client_app
    from strategies.fedavg import FedAvg
    from strategies.fednova import FedNova
    from strategies.flayer import FLAYER
    from strategies.selection import Candidate
    from task.definition import Task
    from task.errors import NovalayerError, SettingsError

__version__ = "0.1.0"

__all__ = [
    "FLAYER",
    "Candidate",
    "FedAvg",
    "FedNova",
    "NovalayerError",
    "SettingsError",
    "Task",
    "build_client_app",
]

# Imported on first use: in a deployment, every message starts a new process.
_HOMES = {
    "FLAYER": "strategies.flayer",
    "Candidate": "strategies.selection",
    "FedAvg": "strategies.fedavg",
    "FedNova": "strategies.fednova",
    "NovalayerError": "task.errors",
    "SettingsError": "task.errors",
    "Task": "task.definition",
    "build_client_app": "client_app.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'novalayer' has no attribute {name!r}")
    from novalayer.clashes import check_no_clash

    check_no_clash("task", "strategies", _HOMES[name].partition(".")[0])
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
