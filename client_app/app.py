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
from client_app.node import Node, federation_size, in_ray_worker, node_name, state_root
from client_app.site_data import SiteData
from strategies.protocol.messages import (
    CLIENTS_FOLDER,
    JOIN,
    SAMPLES_FOLDER,
    Instruction,
    NodeInfo,
    TaskConfig,
)
from strategies.protocol.wire import CONFIG, HEADER, pack_header, unpack_header
from task.common.errors import RefusalError
from task.data.client_data import ClientData, read_manifest
from task.task import Task


def _simulated_node(task_config: TaskConfig, context: Context) -> Node:
    if task_config.run_directory is None:
        raise RefusalError("the run lists sites, but this federation is a simulation")
    root = Path(task_config.run_directory)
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
        load_task=lambda: _task(data(), task_config),
        device="cuda" if one_gpu and task_config.device.startswith("cuda") else task_config.device,
        threads=task_config.threads,
        count_labels=lambda task: _count_labels(task, data()),
    )


def _site_node(task_config: TaskConfig, message: Message, context: Context) -> Node:
    site, run = (
        SiteData.of(context, task_config),
        unpack_header(message.content, Instruction).stamp.run,
    )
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
        load_task=lambda: _task(data(), task_config),
        device=str(context.node_config.get("device", "auto")),
        threads=task_config.threads,
        count_labels=(lambda task: _count_labels(task, data())) if shares_counts else None,
        model_info={
            **task_config.export_facts,
            "label_column": site.options.label_column,
            "spec": task_config.spec and task_config.spec.model_dump(mode="json"),
        },
        tidy_up=partial(shutil.rmtree, encoded, ignore_errors=True),
    )


def _count_labels(task: Task, data: ClientData) -> tuple[int, ...]:
    """Count in the task, whose training samples are fewer if some are set aside to validate."""
    return tuple(np.bincount(task.train[1], minlength=len(data.manifest.spec.classes)).tolist())


def _task(data: ClientData, task_config: TaskConfig) -> Task:
    from task.models import copying_model_for
    from task.training.augment import crop_and_flip

    spec = data.manifest.spec
    if task_config.spec and (difference := task_config.spec.difference(spec)):
        raise RefusalError(f"its data does not fit: {difference}")
    train, test = ((spec.model_inputs(x), y) for x, y in (data.train, data.test))
    augment = crop_and_flip if task_config.augment else None
    return Task(
        copying_model_for(task_config.model, spec, task_config.seed), train, test, augment=augment
    )


def _find_node(is_simulated: Callable[[], bool], message: Message, context: Context) -> Node:
    task_config = unpack_header(message.content, TaskConfig, CONFIG)
    return (
        _simulated_node(task_config, context)
        if is_simulated()
        else _site_node(task_config, message, context)
    )


def _describe(is_simulated: Callable[[], bool], message: Message, context: Context) -> Message:
    simulated = is_simulated()

    def work() -> RecordDict:
        task_config = unpack_header(message.content, TaskConfig, CONFIG)
        device = task_config.device
        if simulated and device == "auto":
            from task.training.devices import choose_device

            device = str(choose_device(device))
        description = NodeInfo(
            name=node_name(context),
            simulated=simulated,
            federation_size=federation_size(context),
            summary=SiteData.of(context, task_config).summarise()
            if task_config.model and not simulated
            else None,
            device=device if simulated else None,
        )
        return RecordDict({HEADER: pack_header(description)})

    return answer(message, work, name=context.node_config.get("name"), simulated=simulated)


def build_app(is_simulated: Callable[[], bool] = in_ray_worker) -> ClientApp:
    built = add_handlers(ClientApp(), partial(_find_node, is_simulated), is_simulated)
    built.query("describe")(partial(_describe, is_simulated))
    return built


app = build_app()
