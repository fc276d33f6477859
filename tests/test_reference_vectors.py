"""The real strategies and client handlers, against the reference implementations' numbers."""

import json
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from torch import nn

from novalayer import FLAYER, FedNova, Task
from tests.support.grid import lost, round_of
from tests.support.toys import as_record, as_weights, grid_of, least_squares


def vectors(pattern):
    paths = sorted((Path(__file__).parent / "vectors").glob(pattern))
    assert paths
    return {path.stem: json.loads(path.read_text()) for path in paths}


def header_of(reply):
    return json.loads(reply.content["novalayer"]["json"])


@pytest.mark.parametrize(
    ("clients", "case"),
    [
        pytest.param(file["clients"], case, id=f"{name}-{case['name']}")
        for name, file in vectors("fednova*.json").items()
        for case in file["cases"]
    ],
)
def test_fednova(clients, case, tmp_path):
    options, rounds = case["options"], case["rounds"]
    steps = np.broadcast_to(case["num_local_steps"], len(clients))
    arrived, asked_again, trajectory = {}, set(), []

    def network(client, request, deliver):
        kind, number = request.metadata.message_type, round_of(request)
        if not kind.startswith("train"):
            return deliver()
        script = rounds[number - 1]
        if kind == "train" and int(client) in script["lost_broadcast"]:
            return lost(request)
        reply = deliver()
        if kind == "train.upload":
            asked_again.add((number, client))
            return lost(request) if int(client) in script["lost_update"] else reply
        assert not reply.content.array_records, "the first upload is a_i alone"
        if int(client) in script["lost_normalizer"]:
            return lost(request)
        arrived[number, client] = header_of(reply)["training"]["scalars"]["a"]
        return reply

    strategy = FedNova(
        lr=options["step_size"],
        momentum=options["momentum"] * options["use_momentum"],
        prox_mu=options["penalty"] * options["use_prox"],
        server_momentum=options["server_momentum"] * options["use_server_momentum"],
        local_steps=dict(enumerate(steps)),
        batch_size=max(len(client["b"]) for client in clients),
        max_skipped_rounds=len(rounds) + 1,
        select=lambda number, *_: rounds[number - 1]["selected"],
    )
    strategy.start(
        grid_of([least_squares(c["A"], c["b"]) for c in clients], tmp_path, network),
        as_record({"weight": np.array([case["x0"]], np.float64)}),
        num_rounds=len(rounds),
        evaluate_fn=lambda _, arrays: trajectory.append(as_weights(arrays)["weight"][0]),
    )

    assert trajectory[-1].dtype == np.float64
    np.testing.assert_allclose(trajectory[1:], [r["x"] for r in rounds], rtol=0, atol=1e-9)
    assert asked_again == arrived.keys()
    for (_, client), a in arrived.items():
        assert a == pytest.approx(case["a"][int(client)], abs=1e-9)


def tanh_cnn(weights):
    def layer(name):
        outputs, inputs, *kernel = weights[f"{name}.weight"].shape
        return nn.Conv2d(inputs, outputs, tuple(kernel)) if kernel else nn.Linear(inputs, outputs)

    return nn.Sequential(
        OrderedDict(
            conv1=layer("conv1"),
            tanh1=nn.Tanh(),
            conv2=layer("conv2"),
            tanh2=nn.Tanh(),
            flatten=nn.Flatten(),
            fc1=layer("fc1"),
            tanh3=nn.Tanh(),
            fc=layer("fc"),
        )
    )


@pytest.mark.parametrize(
    "file", [pytest.param(file, id=name) for name, file in vectors("flayer*.json").items()]
)
def test_flayer(file, tmp_path):
    start = {name: np.array(values, np.float32) for name, values in file["initial_model"].items()}
    tasks = [
        Task(
            partial(tanh_cnn, start),
            *((np.array(c[p]["x"]), np.array(c[p]["y"])) for p in ("train", "test")),
        )
        for c in file["clients"]
    ]
    uploads, models = {}, []

    def network(client, request, deliver):
        reply = deliver()
        if request.metadata.message_type == "train":
            state = load_file(max(tmp_path.glob(f"*/{client}/state-*")))
            sent = [reply.content["values"][name].numpy().size for name in start]
            uploads[round_of(request), int(client)] = (
                header_of(reply)["training"]["details"],
                sent,
                state,
            )
        return reply

    FLAYER(
        lr=file["learning_rate"],
        batch_size=file["batch_size"],
        batch_order="file",
        last_batch="drop",
        flayer_head_layers=file["head_layers"],
        flayer_gain=20,
        flayer_mixing="test-accuracy",
    ).start(
        grid_of(tasks, tmp_path, network),
        as_record(start),
        num_rounds=len(file["rounds"]),
        evaluate_fn=lambda _, arrays: models.append(as_weights(arrays)),
    )

    close = partial(np.testing.assert_allclose, rtol=0, atol=1e-5)
    for number, expected in enumerate(file["rounds"], start=1):
        for client in range(len(tasks)):
            details, sent, state = uploads[number, client]
            assert sent == expected["entries_sent"][client]
            close(details["mixing_weight"], expected["mixing_weight"][client])
            close(details["block_rates"], expected["layer_learning_rates"][client])
            close(state[".mixing_weight"], expected["accuracy"][client])
            for name, head in expected["heads"][client].items():
                close(state[name], head)
        for name, tensor in expected["global_model"].items():
            close(models[number][name], tensor)
