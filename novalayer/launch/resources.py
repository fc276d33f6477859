"""Sizes a simulation to the machine, or to the Ray cluster, that it runs on."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from novalayer.launch.environment import new_workspace, ray_environment, run_captured
from server_app.split_data import SplitData
from strategies.settings.job import MachineSettings
from task.common import NovalayerError, RefusalError, SettingsError, Tensors, log

_WORKER_BYTES = 1 << 30
_MODEL_COPIES = 8
_WORKERS_PER_GPU = 4
# Flower feeds its workers from a default thread pool, which has at most this many threads.
_MOST_WORKERS = 32
_PROBE_SECONDS = 180


@dataclass(frozen=True)
class Resources:
    device: str
    workers: int
    gpus: int

    def federation(self, clients: int, threads: int, *, own_ray: bool) -> dict[str, object]:
        """Return Flower's federation config. Ray hides every GPU that is not reserved here."""
        gpu_share = 1000 // math.ceil(self.workers / self.gpus) / 1000 if self.gpus else 0.0
        options: dict[str, object] = {
            "num-supernodes": clients,
            "client-resources-num-cpus": threads,
            "client-resources-num-gpus": gpu_share,
        }
        if own_ray:
            options["init-args-num-cpus"] = self.workers * threads
            options["init-args-num-gpus"] = self.gpus
        return options

    def environment(self) -> dict[str, str]:
        """Show Ray only the GPU that a device such as `cuda:1` names."""
        kind, _, index = self.device.partition(":")
        if kind != "cuda" or not index:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return {"CUDA_VISIBLE_DEVICES": visible.split(",")[int(index)] if visible else index}


def _most_workers(gpus: int) -> int:
    return min(gpus * _WORKERS_PER_GPU, _MOST_WORKERS) if gpus else _MOST_WORKERS


def fit_workers(cores: int, threads: int, gpus: int, clients: int, room_for: int) -> int:
    return max(1, min(cores // threads, clients, room_for, _most_workers(gpus)))


def usable_device(name: str) -> str:
    from task.training.devices import choose_device  # It imports torch.

    try:
        return str(choose_device(name))
    except RefusalError as error:
        raise SettingsError(f"{error}.") from None


def local_resources(machine: MachineSettings, data: SplitData, model: Tensors) -> Resources:
    import joblib
    import torch

    chosen = torch.device(usable_device(machine.device))
    gpus = 0
    if chosen.type == "cuda":
        gpus = torch.cuda.device_count() if chosen.index is None else 1
    model_bytes = sum(tensor.nbytes for tensor in model.values())
    room_for = psutil.virtual_memory().available // (_WORKER_BYTES + _MODEL_COPIES * model_bytes)
    threads = data.settings.job.threads
    fitting = fit_workers(joblib.cpu_count(), threads, gpus, len(data.ids), room_for)
    return Resources(str(chosen), machine.workers or fitting, gpus)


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
        workers = min(workers, _most_workers(gpus))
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
