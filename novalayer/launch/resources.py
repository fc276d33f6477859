"""Sizes a simulation to the machine, or to the Ray cluster, that it runs on."""

import math
import os
from dataclasses import dataclass

import psutil

from task.common.errors import RefusalError, SettingsError

_WORKER_BYTES = 1 << 30
_MODEL_COPIES = 8
_WORKERS_PER_GPU = 4
# Flower feeds its workers from a default thread pool, which has at most this many threads.
_MOST_WORKERS = 32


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


def most_workers(gpus: int) -> int:
    return min(gpus * _WORKERS_PER_GPU, _MOST_WORKERS) if gpus else _MOST_WORKERS


def fit_workers(*, cores: int, threads: int, gpus: int, clients: int, room_for: int) -> int:
    return max(1, min(cores // threads, clients, room_for, most_workers(gpus)))


def usable_device(name: str) -> str:
    from task.training.devices import choose_device  # It imports torch.

    try:
        return str(choose_device(name))
    except RefusalError as error:
        raise SettingsError(f"{error}.") from None


def local_resources(
    device: str, workers: int | None, *, clients: int, threads: int, model_bytes: int
) -> Resources:
    import joblib
    import torch

    chosen = torch.device(usable_device(device))
    gpus = 0
    if chosen.type == "cuda":
        gpus = torch.cuda.device_count() if chosen.index is None else 1
    room_for = psutil.virtual_memory().available // (_WORKER_BYTES + _MODEL_COPIES * model_bytes)
    workers = workers or fit_workers(
        cores=joblib.cpu_count(), threads=threads, gpus=gpus, clients=clients, room_for=room_for
    )
    return Resources(str(chosen), workers, gpus)
