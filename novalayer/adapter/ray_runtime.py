"""Runs Flower's Simulation Runtime in this process, without a SuperLink.

Flower's own grid, store and queues carry the messages. Four of its fixed choices are replaced:

- It feeds the workers from at most 32 threads, however large the cluster is.
- Its dispatcher looks for messages every 0.1 s, and takes one for each node.
- Its replies can only be polled for, which takes a tenth of a core.
- Its Ray backend copies a broadcast for each message, and cannot prepare a worker.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from flwr.app import Array, Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from novalayer.adapter.ray_worker import (
    Call,
    ClientAppActor,
    Preparation,
    Records,
    put_together,
    take_apart,
)

_IDLE_SECONDS = _PULL_SECONDS = 0.1
_FEWEST_STORED_BYTES = 1 << 20  # Copying fewer takes less time than a call to the store.


class WorkerPool(RayBackend):
    """Ray workers, as a backend for Flower. A large broadcast goes into Ray's store only once.

    Args:
        preparations: A function for each worker, which it calls as it starts.
        needs: The Ray resources of one worker.
    """

    def __init__(self, preparations: Sequence[Preparation], needs: dict[str, Any]) -> None:
        super().__init__({"client_resources": needs, "init_args": {"logging_level": "WARNING"}})
        self._preparations = preparations
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock, self._changed = threading.Lock(), threading.Condition()
        self._started = 0
        self._setup: list[Any] = []
        self._stored: tuple[list[str], list[tuple[str, str, Array]], Any] = [], [], None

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

    def set_up_workers(self, setup: Preparation) -> None:
        """Have each worker call `setup` once, before its next message."""
        self._setup = [ray.put(setup)]

    def process_message(self, message: Message, context: Context) -> tuple[Message, Context]:
        """Have an idle worker answer. The context is unchanged: clients keep state in files."""
        bare, records = take_apart(message)
        worker = self._idle.get()
        try:
            reply = worker.run.remote(Call(bare, self._store(records), context, self._setup))
            return put_together(*ray.get(reply)), context
        finally:
            self._idle.put(worker)

    def _store(self, records: Records) -> Records | list[Any]:
        """Put large tensors in Ray's store, unless they are the very ones of the last message."""
        arrays = [(key, name, a) for key, record in records.items() for name, a in record.items()]
        if sum(len(array.data) for _, _, array in arrays) < _FEWEST_STORED_BYTES:
            return records
        with self._lock:
            keys, last, _ = self._stored
            # The keys count too, since a record may be empty, as it is for `local`.
            if keys != list(records) or _identities(arrays) != _identities(last):
                self._stored = list(records), arrays, ray.put(records)
            return [self._stored[2]]  # In a list, or Ray would fetch it for every message.


def _identities(arrays: list[tuple[str, str, Array]]) -> list[tuple[str, str, int]]:
    return [(key, name, id(array)) for key, name, array in arrays]


class _StoredReplies:
    """Knows which replies Flower's store has, so that a pull can wait for one."""

    def __init__(self) -> None:
        self._answered: set[str] = set()
        self._changed = threading.Condition()

    def store(self, state: Any, replies: queue.Queue[Message], stop: threading.Event) -> None:
        """Move the workers' replies into the store, until the runtime stops."""
        while not stop.is_set():
            with suppress(queue.Empty):
                reply = replies.get(timeout=_PULL_SECONDS)
                state.store_message_res(reply)
                with self._changed:
                    self._answered.add(reply.metadata.reply_to_message_id)
                    self._changed.notify_all()
                del reply

    def pull(
        self, pull: Callable[[Iterable[str]], Iterable[Message]], message_ids: Iterable[str]
    ) -> Iterable[Message]:
        """Wait a moment for any reply, and `pull` those that there are to these messages."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered, _PULL_SECONDS)
            ready = self._answered.intersection(message_ids)
            self._answered -= ready
        return pull(ready) if ready else []


def run_on_one_node(main: Callable[[Grid], None], client: ClientApp, pool: WorkerPool) -> None:
    """Call `main` in a thread, with a node whose messages start in the order sent.

    All the simulated clients share that node, because Flower's dispatcher scans its whole queue
    once for each node. This changes Flower for the whole process.
    """
    server, pushed, run_api = ServerApp(), threading.Event(), vce_api.run_api

    replies = _StoredReplies()

    @server.main()
    def _(grid: Grid, context: Context) -> None:
        push, pull = grid.push_messages, grid.pull_messages

        def push_and_wake(messages: Iterable[Message]) -> list[str]:
            ids = list(push(messages))
            pushed.set()
            return ids

        vars(grid)["push_messages"] = push_and_wake
        vars(grid)["pull_messages"] = partial(replies.pull, pull)
        main(grid)

    def dispatch(
        state: Any, waiting: queue.Queue[Message], nodes: Any, stop: threading.Event
    ) -> None:
        [node] = nodes
        while not stop.is_set():
            pushed.clear()
            for message in state.get_message_ins(node_id=node, limit=None):
                waiting.put(message)
            pushed.wait(_IDLE_SECONDS)

    vars(vce_api).update(
        ThreadPoolExecutor=partial(ThreadPoolExecutor, pool.num_workers),
        add_messages_to_queue=dispatch,
        put_message_into_state=replies.store,
        run_api=lambda app, _, *rest: run_api(app, lambda: pool, *rest),
    )
    run_simulation(server, client, num_supernodes=1)
