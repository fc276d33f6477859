"""Detects a user's module that hides one of our packages, whose names are common ones."""

import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("task", "strategies", "client_app", "server_app")

_MARKERS = {
    "task": "training/learner.py",
    "strategies": "algorithms/fednova.py",
    "client_app": "handlers.py",
    "server_app": "run/directory.py",
}


def check_no_clash(*packages: str) -> None:
    for package in packages:
        loaded = sys.modules.get(package)
        spec = getattr(loaded, "__spec__", None) if loaded else find_spec(package)
        folders = (spec.submodule_search_locations if spec else None) or ()
        if spec and not any(Path(folder, _MARKERS[package]).exists() for folder in folders):
            raise ImportError(
                f"The name {package!r} clashes: {spec.origin or package} hides novalayer's own "
                f"top-level package {package!r}. Move your modules into a package, such as "
                f"myapp/{package}.py, as `flwr new` does, or rename this one."
            )
