"""Runs Flower's Simulation Runtime in this process, without a SuperLink.

Flower's own pool, grid and queues carry the messages. Three of its fixed choices are replaced:

- It feeds the workers from at most 32 threads, however large the cluster is.
- Its dispatcher looks for messages every 0.1 s, and takes one for each node.
- It starts a worker on every core, and lets Ray pack them onto as few GPUs as it can.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue
from typing import Any

import ray
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from flwr.simulation.ray_transport.ray_actor import BasicActorPool, ClientAppActor

Preparation = Callable[[], None]
_IDLE_SECONDS = 0.1


class Runtime:
    """A node whose messages start in the order sent, on one worker for each of `preparations`.

    Each worker calls its preparation as it starts. `needs` are its Ray resources.
    """

    def __init__(self, preparations: Sequence[Preparation], needs: dict[str, Any]) -> None:
        self._preparations, self._backend = preparations, {"client_resources": needs}
        self._pushed, self._started = threading.Event(), threading.Event()
        self._workers: list[Any] = []

    def run(self, main: Callable[[Grid], None], client: ClientApp) -> None:
        """Call `main` in a thread, for good. This changes Flower for the whole process."""
        server = ServerApp()

        @server.main()
        def _(grid: Grid, context: Context) -> None:
            vars(grid)["push_messages"] = partial(self._push, grid.push_messages)
            main(grid)

        threads = partial(ThreadPoolExecutor, len(self._preparations))
        run_api = vce_api.run_api

        def with_our_workers(app: Any, backend: Callable[[], Any], *rest: Any) -> None:
            run_api(app, lambda: self._with_workers(backend()), *rest)

        vars(vce_api).update(
            ThreadPoolExecutor=threads,
            add_messages_to_queue=self._dispatch,
            run_api=with_our_workers,
        )
        run_simulation(server, client, num_supernodes=1, backend_config=self._backend)

    def wait_for_workers(self) -> None:
        """Return when each worker is prepared or dead. A message then finds out which."""
        self._started.wait()
        answers = [worker.__ray_ready__.remote() for worker in self._workers]
        ray.wait(answers, num_returns=len(answers))

    def _push(self, push: Callable[..., Iterable[str]], messages: Iterable[Message]) -> list[str]:
        ids = list(push(messages))
        self._pushed.set()
        return ids

    def _dispatch(
        self, state: Any, queue: Queue[Message], nodes: Iterable[int], stop: threading.Event
    ) -> None:
        [node] = nodes
        while not stop.is_set():
            self._pushed.clear()
            for message in state.get_message_ins(node_id=node, limit=None):
                queue.put(message)
            self._pushed.wait(_IDLE_SECONDS)

    def _with_workers(self, backend: Any) -> Any:
        def build(app: Callable[[], ClientApp]) -> None:
            arguments: dict[str, Any] = {}
            actor: Any = ClientAppActor
            pool = BasicActorPool(actor, backend.client_resources, arguments)
            for prepare in self._preparations:
                arguments["on_actor_init_fn"] = prepare
                pool.add_actors_to_pool(1)
            backend.pool, backend.app_fn, self._workers = pool, app, list(pool.pool)
            self._started.set()

        backend.build = build
        return backend
