"""The environment that Flower and Ray run in: nothing phones home, and nothing is shared."""

import os
import site
import socket
import subprocess
import sysconfig
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
"""Switches off the telemetry, the update check and the downloads of Flower and Ray."""

ALLOCATOR_SETTINGS = {
    # Gradients are allocated anew on every step. This keeps glibc from returning them to the
    # kernel each time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    # A heap in huge pages spares a training step most of its TLB misses.
    "MALLOC_TOP_PAD_": str(16 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

# Ray's sockets lie deep inside its folder, and a socket's path has about 100 characters.
_LONGEST_TEMPORARY_ROOT = 20

run_captured = partial(subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def flower_environment(flower_home: Path) -> dict[str, str]:
    """Return the environment for a Flower process that keeps its files in `flower_home`."""
    environment = {**ALLOCATOR_SETTINGS, **os.environ, **OFFLINE, "FLWR_HOME": str(flower_home)}
    # Flower starts its own commands by name, also when no virtual environment is active.
    flwr = next((file for file in metadata.files("flwr") or () if file.name == "flwr"), None)
    scripts = Path(flwr.locate()).resolve().parent if flwr else sysconfig.get_path("scripts")
    environment["PATH"] = os.pathsep.join([str(scripts), os.environ.get("PATH", "")])
    environment["PYTHONUNBUFFERED"] = "1"
    paths = os.environ.get("PYTHONPATH")
    if paths:
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = f"{bypass},127.0.0.1,localhost" if bypass else "127.0.0.1,localhost"
    return environment | {"no_proxy": hosts, "NO_PROXY": hosts}


def free_port() -> int:
    """Return a loopback port that is unused at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def new_workspace() -> Path:
    """Make a temporary folder that only this user can enter, with a path short enough for Ray."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_ROOT
    return Path(tempfile.mkdtemp(prefix="nl-", dir=None if short else "/tmp"))


def ray_environment(workspace: Path, ray_address: str | None) -> dict[str, str]:
    """Return the environment of a simulation that keeps its files in `workspace`."""
    # Without this file in its home, Ray asks the cloud metadata addresses where it runs.
    (workspace / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    environment = flower_environment(workspace / "flwr")
    environment.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    # Under `uv run`, Ray would copy the project.
    environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    environment |= {"HOME": str(workspace), "PYTHONUSERBASE": site.getuserbase()}
    if ray_address:
        return environment | {"RAY_ADDRESS": ray_address}
    return environment | {
        "RAY_ADDRESS": "local",
        "RAY_TMPDIR": str(workspace),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray use loopback, on Linux too.
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # We assign the GPUs ourselves.
        # Or Ray's store would hold every reply of the last second, each as large as the model.
        "RAY_free_objects_period_milliseconds": "0",
    }
