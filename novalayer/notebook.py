"""The public names for notebooks and scripts."""

import os
from pathlib import Path

from novalayer.installation import check_installation

check_installation()

from novalayer.results import Run, load_run
from task.common import SettingsError

__all__ = ["Run", "load_run", "run"]


def run(
    config: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    ray_address: str | None = None,
    **settings: object,
) -> Run:
    """Simulate a federation, and return its results. An interrupt stops all that it started.

    Args:
        config: A TOML file of settings, which `settings` override.
        out: A new folder for the run. The default is one under `runs/`.
        ray_address: An existing Ray cluster to simulate on.
        **settings: Any setting of docs/settings.md, with underscores for hyphens.

    Raises:
        SettingsError: Before anything starts.
        NovalayerError: If the run fails.
    """
    from novalayer.launch.display import showing_log  # `load_run` needs none of these.
    from novalayer.launch.runs import start_simulation
    from novalayer.launch.simulation import Simulator
    from novalayer.settings_file import hyphenated, take_out, with_file

    for name, value in settings.items():
        if callable(value):
            raise SettingsError(
                f"{name} must be a name or a reference such as file.py:name, and not an object: "
                "the clients are other processes, which load their code from a file."
            )
    with showing_log(), Simulator(ray_address) as simulator:
        chosen = {name: value for name, value in hyphenated(settings).items() if value is not None}
        given = with_file(None if config is None else Path(config), chosen)
        folder = take_out(given, None if out is None else Path(out))
        return load_run(start_simulation(given, folder, simulator).path)
