"""What the host does: it runs Flower's runtime and the ServerApp, for one run after another."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from flwr.serverapp import Grid

from client_app.app import app
from client_app.process import prepare_worker
from novalayer.adapter.backend import Backend
from novalayer.adapter.runtime import run_on_one_node
from novalayer.launch.host.handle import LOG, ORDER, Order
from novalayer.launch.resources import Resources
from server_app.app import serve
from server_app.run.directory import RunDirectory
from server_app.run.events import Event, emit
from strategies.engine.network import Network

_POLL_SECONDS = 0.01
_STRAGGLER_SECONDS = 60


@contextmanager
def _ending_the_process() -> Iterator[None]:
    """After a failure, messages may be under way that no later run should meet."""
    try:
        yield
    finally:
        traceback.print_exc()
        os._exit(1)


def _wait_for_workers(backend: Backend, order: Order) -> None:
    directory, wanted = RunDirectory(order.directory), backend.num_workers
    cause = "Other jobs may be using Ray's cores."
    if not backend.wait_for_workers(1, order.patience):
        text = f"No worker has started after {order.patience:g} s, the join-timeout. {cause}"
        emit(directory, Event(kind="failed", text=text))
        raise TimeoutError(text)
    started = backend.wait_for_workers(wanted, min(order.patience, _STRAGGLER_SECONDS))
    if started < wanted:
        text = f"Only {started} of {wanted} workers have started so far. {cause}"
        emit(directory, Event(kind="warning", text=text))


def _serve_orders(backend: Backend, grid: Grid) -> None:
    has_waited = False
    with _ending_the_process():
        while True:
            while not Path(ORDER).exists():
                time.sleep(_POLL_SECONDS)
            order = Order.model_validate_json(Path(ORDER).read_bytes())
            Path(ORDER).unlink()
            with (RunDirectory(order.directory).logs / LOG).open("ab") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            if order.patience and not has_waited:
                has_waited = True
                _wait_for_workers(backend, order)
            serve(Network(grid, order.clients), {"resume": str(order.directory)}, lambda _: None)


def serve_runs(resources: Resources) -> None:
    preparations = [partial(prepare_worker, gpu) for gpu in resources.gpu_of_each_worker()]
    needs = {"num_cpus": resources.threads, "num_gpus": resources.gpu_share}
    with _ending_the_process():
        backend = Backend(preparations, needs)
        run_on_one_node(partial(_serve_orders, backend), app, backend)
