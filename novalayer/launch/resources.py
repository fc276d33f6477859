"""Sizes a simulation to the machine, or to the Ray cluster, that it runs on."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from novalayer.launch.environment import new_workspace, ray_environment, run_captured
from strategies.run_settings import RunSettings
from strategies.settings.schema import split_list
from task.common import NovalayerError, RefusalError, SettingsError, Tensors, log
from task.data.spec import FrozenModel

_WORKER_BYTES = 1 << 30
_MODEL_COPIES = 8
_WORKERS_PER_GPU = 4
_PROBE_SECONDS = 180


class Resources(FrozenModel):
    device: str
    workers: int
    threads: int
    gpus: tuple[str, ...] = ()
    """This machine's GPUs to use, each by the number or the UUID that CUDA knows it by."""
    ray_address: str | None = None
    gpu_share: float = 0.0
    """On a cluster, Ray gives each worker this share of a GPU."""

    def gpu_of_each_worker(self) -> list[str | None]:
        """Deal the GPUs out in turn. Ray would fill one before it used the next."""
        return list(islice(cycle(self.gpus or [None]), self.workers))


def fit_workers(cores: int, threads: int, gpus: int, clients: int, room_for: int) -> int:
    return max(1, min(cores // threads, clients, room_for, gpus * _WORKERS_PER_GPU or clients))


def gpus_for(device: str, count: int) -> tuple[str, ...]:
    """Return the GPUs that `device` names, of the `count` that torch sees."""
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return ()
    visible = split_list(os.environ.get("CUDA_VISIBLE_DEVICES", "")) or range(count)
    names = tuple(map(str, visible))[:count]
    return (names[int(index)],) if index else names


def usable_device(name: str) -> str:
    from task.training.devices import choose_device  # It imports torch.

    try:
        return str(choose_device(name))
    except RefusalError as error:
        raise SettingsError(f"{error}.") from None


class Machine:
    """This machine's cores and free memory, as they were before our own workers took any."""

    def __init__(self) -> None:
        import joblib

        self._cores = joblib.cpu_count()
        self._memory = psutil.virtual_memory().available + psutil.Process().memory_info().rss

    def guess(self, settings: RunSettings) -> Resources:
        """Answer before torch, the data and the model are loaded, so that Ray can start."""
        return self._fitted(settings, "cpu", (), model_bytes=0)

    def resources(self, settings: RunSettings, model: Tensors) -> Resources:
        import torch

        assert settings.machine is not None  # It is a simulation.
        device = usable_device(settings.machine.device)
        gpus = gpus_for(device, torch.cuda.device_count())
        return self._fitted(settings, device, gpus, sum(t.nbytes for t in model.values()))

    def _fitted(
        self, settings: RunSettings, device: str, gpus: tuple[str, ...], model_bytes: int
    ) -> Resources:
        assert settings.machine is not None
        assert settings.split is not None
        free = self._memory - psutil.Process().memory_info().rss  # This process holds the data.
        room_for = free // (_WORKER_BYTES + _MODEL_COPIES * model_bytes)
        threads, clients = settings.job.threads, settings.split.clients
        fitting = fit_workers(self._cores, threads, len(gpus), clients, room_for)
        workers = settings.machine.workers or fitting
        return Resources(device=device, workers=workers, threads=threads, gpus=gpus)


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
    """Check that every node of the cluster can work, and return what they offer."""
    nodes = _probe(address, folder)
    problems = [problem for node in nodes for problem in _problems(node, folder)]
    if problems:
        raise NovalayerError("\n".join(problems[:10]))
    resources = fit_cluster(nodes, address, device, threads)
    log.info(
        "The Ray cluster has %d nodes, with room for %d workers.", len(nodes), resources.workers
    )
    return resources


def fit_cluster(nodes: list[dict[str, Any]], address: str, device: str, threads: int) -> Resources:
    places = [(node["cores"] // threads, node["gpus"]) for node in nodes]
    places = [(room, gpus) for room, gpus in places if room]
    if not places:
        raise SettingsError(f"threads is {threads}, but no node of the cluster has so many cores.")
    with_gpus = [(room, gpus) for room, gpus in places if gpus and device in ("auto", "cuda")]
    common: dict[str, Any] = {"threads": threads, "ray_address": address}
    if with_gpus:
        # Ray fills one GPU before the next, so give each only as many as every node can feed.
        each = max(min(_WORKERS_PER_GPU, *(room // gpus for room, gpus in with_gpus)), 1)
        workers = sum(min(room, gpus * each) for room, gpus in with_gpus)
        return Resources(device="cuda", workers=workers, gpu_share=1000 // each / 1000, **common)
    if device not in ("auto", "cpu"):
        raise SettingsError(
            f"device is {device}, but this cluster offers cpu, or cuda if it has GPUs."
        )
    return Resources(device="cpu", workers=sum(room for room, _ in places), **common)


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
