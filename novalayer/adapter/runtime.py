"""Runs Flower's Simulation Runtime in this process, without a SuperLink.

Flower's own grid, store and queues carry the messages. Two of its fixed choices are replaced:

- It feeds the workers from at most 32 threads, however large the cluster is.
- Its dispatcher looks for messages every 0.1 s, and takes one for each node.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from novalayer.adapter.backend import Backend

_IDLE_SECONDS = 0.1


def run_on_one_node(main: Callable[[Grid], None], client: ClientApp, backend: Backend) -> None:
    """Call `main` in a thread, with a node whose messages start in the order sent.

    This changes Flower for the whole process.
    """
    server, pushed, run_api = ServerApp(), threading.Event(), vce_api.run_api

    @server.main()
    def _(grid: Grid, context: Context) -> None:
        push = grid.push_messages

        def push_and_wake(messages: Iterable[Message]) -> list[str]:
            ids = list(push(messages))
            pushed.set()
            return ids

        vars(grid)["push_messages"] = push_and_wake
        main(grid)

    def dispatch(state: Any, queue: Queue[Message], nodes: Any, stop: threading.Event) -> None:
        [node] = nodes
        while not stop.is_set():
            pushed.clear()
            for message in state.get_message_ins(node_id=node, limit=None):
                queue.put(message)
            pushed.wait(_IDLE_SECONDS)

    vars(vce_api).update(
        ThreadPoolExecutor=partial(ThreadPoolExecutor, backend.num_workers),
        add_messages_to_queue=dispatch,
        run_api=lambda app, _, *rest: run_api(app, lambda: backend, *rest),
    )
    run_simulation(server, client, num_supernodes=1)
