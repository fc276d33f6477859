"""The built-in ClientApp, for a simulated client and for a site alike."""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.guard import answer
from client_app.handlers import add_handlers
from client_app.node import Node, federation_size, node_name, state_root
from client_app.process import PROCESS, in_ray_worker
from client_app.site_data import SiteData
from strategies.protocol.messages import JOIN, Instruction, NodeInfo, TaskConfig
from strategies.protocol.wire import CONFIG, HEADER, pack_header, unpack_header
from task.common.errors import RefusalError
from task.common.names import CLIENTS_FOLDER, SAMPLES_FOLDER
from task.data.client_data import ClientData, read_manifest
from task.task import Task


def _simulated_node(config: TaskConfig, context: Context) -> Node:
    if config.run_directory is None:
        raise RefusalError("the run lists sites, but this federation is a simulation")
    root = Path(config.run_directory)
    folder = root / SAMPLES_FOLDER / node_name(context)
    if not folder.is_dir():
        raise RefusalError(
            f"its worker on {os.uname().nodename} cannot see {root}, which holds the clients' "
            "data and state: on a cluster, `out` must be on a shared file system"
        )
    client = read_manifest(folder).client or node_name(context)
    data = cache(partial(ClientData.load, folder))
    # Ray shows a worker only the GPU that it was given, under the index 0.
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").isdigit()
    return Node(
        name=client,
        client=client,
        simulated=True,
        federation_size=federation_size(context),
        folder=lambda _run: root / CLIENTS_FOLDER / client,
        load_task=lambda: _task(data(), config),
        device="cuda" if one_gpu and config.device.startswith("cuda") else config.device,
        threads=config.threads,
        count_labels=lambda task: _count_labels(task, data()),
    )


def _site_node(config: TaskConfig, message: Message, context: Context) -> Node:
    site = SiteData.of(context, config)
    run = unpack_header(message.content, Instruction).stamp.run
    folder = state_root(context) / run / site.client
    encoded = folder / SAMPLES_FOLDER
    data = cache(partial(site.load, encoded, afresh=message.metadata.message_type == JOIN))
    shares_counts = context.node_config.get("share-label-counts") is True
    return Node(
        name=node_name(context),
        client=site.client,
        simulated=False,
        federation_size=None,
        folder=lambda _run: folder,
        load_task=lambda: _task(data(), config),
        device=str(context.node_config.get("device", "auto")),
        threads=config.threads,
        count_labels=(lambda task: _count_labels(task, data())) if shares_counts else None,
        model_info={
            **config.export_facts,
            "label_column": site.options.label_column,
            "spec": config.spec and config.spec.model_dump(mode="json"),
        },
        tidy_up=partial(shutil.rmtree, encoded, ignore_errors=True),
    )


def _count_labels(task: Task, data: ClientData) -> tuple[int, ...]:
    """Count in the task, whose training samples are fewer if some are set aside to validate."""
    return tuple(np.bincount(task.train[1], minlength=len(data.manifest.spec.classes)).tolist())


def _task(data: ClientData, config: TaskConfig) -> Task:
    from task.training.augment import crop_and_flip

    spec = data.manifest.spec
    difference = config.spec and config.spec.difference(spec)
    if difference:
        raise RefusalError(f"its data does not fit: {difference}")
    train, test = ((spec.model_inputs(x), y) for x, y in (data.train, data.test))
    augment = crop_and_flip if config.augment else None
    model = PROCESS.model_factory(config.model, spec, config.seed)
    return Task(model, train, test, augment=augment)


def _find_node(is_simulated: Callable[[], bool], message: Message, context: Context) -> Node:
    config = unpack_header(message.content, TaskConfig, CONFIG)
    if is_simulated():
        return _simulated_node(config, context)
    return _site_node(config, message, context)


def _describe(is_simulated: Callable[[], bool], message: Message, context: Context) -> Message:
    simulated = is_simulated()

    def work() -> RecordDict:
        config = unpack_header(message.content, TaskConfig, CONFIG)
        name, summary, device = node_name(context), None, config.device if simulated else None
        if device == "auto":
            from task.training.devices import choose_device

            device = str(choose_device(device))
        if config.model and not simulated:
            summary = SiteData.of(context, config).summarise()
        size = federation_size(context)
        info = NodeInfo(
            name=name, simulated=simulated, federation_size=size, summary=summary, device=device
        )
        return RecordDict({HEADER: pack_header(info)})

    return answer(message, context, work, simulated=simulated)


def build_app(is_simulated: Callable[[], bool] = in_ray_worker) -> ClientApp:
    built = add_handlers(ClientApp(), partial(_find_node, is_simulated), is_simulated)
    built.query("describe")(partial(_describe, is_simulated))
    return built


app = build_app()
