"""Flower's Ray backend, with workers that we prepare and a broadcast that is stored once."""

import copy
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ray
from flwr.app import Array, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

from novalayer.adapter.worker import ClientAppActor, Preparation


class Backend(RayBackend):
    """One worker for each of `preparations`, which it calls as it starts, with the Ray `needs`."""

    def __init__(self, preparations: Sequence[Preparation], needs: dict[str, Any]) -> None:
        super().__init__({"client_resources": needs, "init_args": {"logging_level": "WARNING"}})
        self._preparations = preparations
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock, self._changed = threading.Lock(), threading.Condition()
        self._started = 0
        self._stored: tuple[list[tuple[str, str, Array]], Any] = [], None

    @property
    def num_workers(self) -> int:
        return len(self._preparations)

    def build(self, app_fn: Callable[[], ClientApp]) -> None:
        actor: Any = ray.remote(ClientAppActor)
        actor = actor.options(**self.client_resources)
        workers = [actor.remote(prepare, app_fn()) for prepare in self._preparations]
        threading.Thread(target=self._admit, args=(workers,), daemon=True).start()

    def _admit(self, workers: list[Any]) -> None:
        """Use a worker once it is prepared, or dead, which a message then finds out.

        On a cluster that others use too, some may never start.
        """
        starting = {worker.__ray_ready__.remote(): worker for worker in workers}
        while starting:
            [answer], _ = ray.wait(list(starting))
            self._idle.put(starting.pop(answer))
            with self._changed:
                self._started += 1
                self._changed.notify_all()

    def wait_for_workers(self, count: int, seconds: float) -> int:
        """Wait until `count` workers have started or the time is up, and return how many have."""
        with self._changed:
            self._changed.wait_for(lambda: self._started >= count, seconds)
            return self._started

    def process_message(self, message: Message, context: Context) -> tuple[Message, Context]:
        """The context comes back unchanged: our clients keep their state in files."""
        content, bare = message.content, copy.copy(message)
        bare.content = RecordDict({**content.config_records, **content.metric_records})
        worker = self._idle.get()
        try:
            return ray.get(worker.run.remote(bare, context, self._store(content))), context
        finally:
            self._idle.put(worker)

    def _store(self, content: RecordDict) -> list[Any]:
        """Put the tensors in Ray's store, unless they are the very ones of the last message."""
        records = dict(content.array_records)
        arrays = [(key, name, a) for key, record in records.items() for name, a in record.items()]
        if not records:
            return []
        with self._lock:
            last, reference = self._stored
            if _identities(arrays) != _identities(last) or reference is None:
                self._stored = arrays, ray.put(records)
            return [self._stored[1]]  # In a list, or Ray would fetch it for every message.


def _identities(arrays: list[tuple[str, str, Array]]) -> list[tuple[str, str, int]]:
    return [(key, name, id(array)) for key, name, array in arrays]
