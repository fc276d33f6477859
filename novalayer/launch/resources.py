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
        options: dict[str, object] = {
            "num-supernodes": clients,
            "client-resources-num-cpus": threads,
            "client-resources-num-gpus": self.gpu_share,
        }
        if own_ray:
            options["init-args-num-cpus"] = self.workers * threads
            options["init-args-num-gpus"] = self.gpus
        return options

    @property
    def gpu_share(self) -> float:
        if not self.gpus:
            return 0.0
        return math.floor(1000 / math.ceil(self.workers / self.gpus)) / 1000

    def environment(self) -> dict[str, str]:
        """Show Ray only the GPU that a device such as `cuda:1` names."""
        kind, _, index = self.device.partition(":")
        if kind != "cuda" or not index:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return {"CUDA_VISIBLE_DEVICES": visible.split(",")[int(index)] if visible else index}


def fit_workers(*, cores: int, threads: int, gpus: int, clients: int, room_for: int) -> int:
    limits = [cores // threads, clients, room_for, _MOST_WORKERS]
    return max(1, min(*limits, gpus * _WORKERS_PER_GPU or _MOST_WORKERS))


def local_resources(
    device: str, workers: int | None, *, clients: int, threads: int, model_bytes: int
) -> Resources:
    import joblib
    import torch

    from task.training.devices import choose_device

    try:
        chosen = choose_device(device)
    except RefusalError as error:
        raise SettingsError(f"{error}.") from None
    gpus = 0
    if chosen.type == "cuda":
        gpus = torch.cuda.device_count() if chosen.index is None else 1
    room_for = psutil.virtual_memory().available // (_WORKER_BYTES + _MODEL_COPIES * model_bytes)
    workers = workers or fit_workers(
        cores=joblib.cpu_count(), threads=threads, gpus=gpus, clients=clients, room_for=room_for
    )
    return Resources(str(chosen), workers, gpus)
