"""Checks that an existing Ray cluster can run a simulation, and sizes the simulation to it."""

import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from novalayer.launch.environment import new_workspace, ray_environment, run_captured
from novalayer.launch.resources import Resources, most_workers
from task.common.errors import NovalayerError, SettingsError
from task.common.log import log

_PROBE_SECONDS = 180


def check_reachable(address: str) -> None:
    """Fail at once, where Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdigit():
        raise SettingsError(
            f"ray-address must be the head's HOST:PORT, as `ray start` prints it; got {address!r}."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise NovalayerError(f"No Ray cluster answers at {address}: {error}.") from error


def cluster_resources(address: str, folder: Path, device: str, threads: int) -> Resources:
    """Return what the cluster offers. Flower starts a worker on every core of it."""
    nodes = _probe(address, folder)
    problems = [problem for node in nodes for problem in _problems(node, folder)]
    if problems:
        raise NovalayerError("\n".join(problems[:10]))
    gpus = sum(node["gpus"] for node in nodes) if device in ("auto", "cuda") else 0
    if device not in ("auto", "cpu") and not gpus:
        raise SettingsError(
            f"device is {device}, but this cluster offers cpu, or cuda if it has GPUs."
        )
    workers = sum(node["cores"] // threads for node in nodes)
    if not workers:
        raise SettingsError(f"threads is {threads}, but no node of the cluster has so many cores.")
    if gpus:
        workers = min(workers, most_workers(gpus))
    log.info("The Ray cluster has %d nodes, with room for %d workers.", len(nodes), workers)
    return Resources("cuda" if gpus else "cpu", min(workers, 256), gpus)


def _problems(node: dict[str, Any], folder: Path) -> Iterator[str]:
    who = f"The Ray node {node['host']} ({node['address']})"
    if node["missing"]:
        yield (
            f"{who} cannot see the code: it cannot import {node['missing']}. "
            "Install novalayer on every node of the cluster."
        )
    if not (node["sees_folder"] and node["writable"]):
        yield (
            f"{who} cannot {'write to' if node['sees_folder'] else 'see'} {folder}, which "
            "holds the clients' data and state. Put `out` on a file system that every node "
            "mounts at the same path."
        )


def _probe(address: str, folder: Path) -> list[dict[str, Any]]:
    workspace = new_workspace()
    command = [sys.executable, "-P", str(Path(__file__).with_name("cluster_probe.py")), str(folder)]
    environment = ray_environment(workspace, address)
    try:
        done = run_captured(command, env=environment, cwd=workspace, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise NovalayerError(f"The Ray cluster at {address} did not answer in time.") from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
    if done.returncode:
        cause = "\n".join(done.stderr.strip().splitlines()[-5:])
        raise NovalayerError(f"Cannot use the Ray cluster at {address}:\n{cause}")
    return list(json.loads(done.stdout.splitlines()[-1]))
