"""The built-in ClientApp, for a simulated client and for a site alike."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.guard import answer
from client_app.handlers import add_handlers
from client_app.node import Node, federation_size, in_ray_worker, node_name, state_root
from strategies.protocol import CLIENTS_FOLDER, SAMPLES_FOLDER, Brief, Description
from strategies.wire import CONFIG, HEADER, pack_header, unpack_header
from task.client_data import ClientData, read_manifest
from task.definition import Task
from task.errors import RefusalError


@dataclass
class _Holdings:
    """A node's data, read at most once per message, and only if the message needs it."""

    folder: Path
    brief: Brief

    @cached_property
    def _data(self) -> ClientData:
        return ClientData.load(self.folder)

    def task(self) -> Task:
        from task.models import find_model

        data, spec = self._data, self._data.manifest.spec
        if self.brief.spec and (difference := self.brief.spec.difference(spec)):
            raise RefusalError(f"its data does not fit: {difference}")
        train, test = ((spec.model_inputs(x), y) for x, y in (data.train, data.test))
        factory = find_model(self.brief.model)
        return Task(partial(factory, spec.input_shape, len(spec.classes)), train, test)

    def label_counts(self) -> list[int]:
        return self._data.label_counts()


def _simulated_node(brief: Brief, context: Context) -> Node:
    client = node_name(context)
    if brief.run_directory is None:
        raise RefusalError("the run lists sites, but this federation is a simulation")
    root = Path(brief.run_directory)
    if not (root / SAMPLES_FOLDER / client).is_dir():
        raise RefusalError(
            f"its worker on {os.uname().nodename} cannot see {root}, which holds the clients' "
            "data and state: on a cluster, `out` must be on a shared file system"
        )
    holdings = _Holdings(root / SAMPLES_FOLDER / client, brief)
    # Ray shows a worker only the GPU that it was given, under the index 0.
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").isdigit()
    return Node(
        name=client,
        client=client,
        simulated=True,
        federation_size=federation_size(context),
        folder=lambda _run: root / CLIENTS_FOLDER / client,
        load_task=holdings.task,
        device="cuda" if one_gpu and brief.device.startswith("cuda") else brief.device,
        threads=brief.threads,
        label_counts=holdings.label_counts,
    )


def _site_node(brief: Brief, context: Context) -> Node:
    name, holdings = node_name(context), _Holdings(_site_data(context), brief)
    client = read_manifest(holdings.folder).client or name
    shares_counts = context.node_config.get("share-label-counts") is True
    return Node(
        name=name,
        client=client,
        simulated=False,
        federation_size=None,
        folder=lambda run: state_root(context) / run / client,
        load_task=holdings.task,
        device=str(context.node_config.get("device", "auto")),
        threads=brief.threads,
        label_counts=holdings.label_counts if shares_counts else None,
        model_info=brief.model_dump(mode="json", include={"model", "spec"}),
    )


def _site_data(context: Context) -> Path:
    if "data" not in context.node_config:
        raise RefusalError("its --node-config names no data")
    return Path(str(context.node_config["data"])).expanduser()


def _find_node(is_simulated: Callable[[], bool], message: Message, context: Context) -> Node:
    brief = unpack_header(message.content, Brief, CONFIG)
    return _simulated_node(brief, context) if is_simulated() else _site_node(brief, context)


def _describe(is_simulated: Callable[[], bool], message: Message, context: Context) -> Message:
    simulated = is_simulated()

    def work() -> RecordDict:
        device = unpack_header(message.content, Brief, CONFIG).device
        if simulated and device == "auto":
            from task.devices import choose_device

            device = str(choose_device(device))
        description = Description(
            name=node_name(context),
            simulated=simulated,
            federation_size=federation_size(context),
            spec=None if simulated else read_manifest(_site_data(context)).spec,
            device=device if simulated else None,
        )
        return RecordDict({HEADER: pack_header(description)})

    return answer(message, work, name=context.node_config.get("name"), simulated=simulated)


def build_app(is_simulated: Callable[[], bool] = in_ray_worker) -> ClientApp:
    built = add_handlers(ClientApp(), partial(_find_node, is_simulated), is_simulated)
    built.query("describe")(partial(_describe, is_simulated))
    return built


app = build_app()
