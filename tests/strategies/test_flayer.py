import numpy as np
import pytest
from safetensors.numpy import load_file
from torch import nn

from novalayer import FLAYER, FedAvg, NovalayerError, Task
from strategies.algorithms.flayer import block_rates
from strategies.engine.state import ServerState
from tests.support.toys import (
    batch_norm_mlp,
    blob_tasks,
    blobs,
    first_weights,
    grid_of,
    least_squares,
    mlp,
    rounds_of,
    same_bytes,
    train,
)


def test_block_rates():
    rates = block_rates([[9.0], [1.0, 0.0], [9.0]], lr=0.1, gain=2)
    middle = 0.2 * (1 + (np.log(2) + np.log(1 + 1e8)) / 4)
    assert rates == pytest.approx([0.1, middle, 0.02])
    assert block_rates([[3.0]], lr=0.1, gain=2) == [0.1]


def test_with_every_part_off_it_is_fedavg(tmp_path):
    plain = FLAYER(
        flayer_mixing="none", flayer_head_epochs=0, flayer_rates="uniform", flayer_mask="none"
    )
    ours, theirs = (train(s, blob_tasks(), tmp_path, 3).model for s in (plain, FedAvg()))
    assert same_bytes(ours, theirs)


@pytest.mark.parametrize(
    "option",
    [
        {"flayer_mixing": "none"},
        {"flayer_mixing": "test-accuracy"},
        {"flayer_head_epochs": 0},
        {"flayer_head_epochs": 2},
        {"flayer_head_layers": 2},
        {"flayer_rates": "uniform"},
        {"flayer_blocks": "0,4,2"},
        {"flayer_gain": 3},
        {"flayer_mask": "all"},
        {"flayer_mask": "none"},
        {"batch_order": "file"},
        {"last_batch": "drop"},
    ],
    ids=str,
)
def test_each_option_has_an_effect(option, tmp_path):
    usual, changed = (train(FLAYER(**o), blob_tasks(), tmp_path, 3).model for o in ({}, option))
    assert not same_bytes(usual, changed)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("kernels", [20, 2, 25, 2, 1600, 25, 120, 3]),
        ("all", [18, 2, 25, 2, 800, 25, 120, 3]),
        ("none", [180, 20, 100, 5, 1600, 40, 120, 3]),
    ],
)
def test_uploads_carry_only_what_is_kept(mask, expected, tmp_path):
    def model():
        convolutions = nn.Conv2d(1, 20, 3), nn.Conv2d(20, 5, 1)
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(40, 40), nn.Linear(40, 3))

    sent = []

    def network(client, request, deliver):
        reply = deliver()
        sent.extend(array.numpy().size for array in reply.content.get("values", {}).values())
        return reply

    data = np.random.default_rng(0).normal(size=(6, 1, 4, 6)), np.arange(6) % 3
    [row] = train(FLAYER(flayer_mask=mask), [Task(model, data)], tmp_path, 1, network=network).rows
    assert sent == expected
    assert row.clients["0"]["upload_share"] == sum(expected) / 2068
    assert (row.bytes_up < 0.7 * row.bytes_down) == (mask == "all")


def test_opposite_labels_tell_global_and_personal_scores_apart(tmp_path):
    def task(flip, seed):
        inputs = np.random.default_rng(seed).normal(size=(200, 4))
        labels = ((inputs[:, 0] > 0) ^ flip).astype(np.int64)
        return Task(mlp, (inputs[:100], labels[:100]), (inputs[100:], labels[100:]))

    row = train(FLAYER(lr=0.3), [task(False, 0), task(True, 1)], tmp_path, 15).rows[-1]
    assert row.personal_accuracy > 0.9
    assert row.global_accuracy < 0.65


def test_a_head_survives_a_round_off_and_a_restart(tmp_path):
    def run(folder, restart):
        def strategy():
            return FLAYER(lr=0.2, select=lambda number, *_: ["1"] if number == 2 else ["0", "1"])

        state = ServerState(first_weights(mlp))
        if restart:
            list(rounds_of(strategy(), grid_of(blob_tasks(), folder), state, 2))
        # Another grid has other node ids, and nothing in `context.state`.
        steps = rounds_of(strategy(), grid_of(blob_tasks(), folder, seed=7), state, 3)
        return [row for rows in steps for row in rows][-1], state.model

    row, model = run(tmp_path / "restarted", restart=True)
    after_round_1 = load_file(min(tmp_path.glob("restarted/*/0/state-*")))
    assert row.clients["0"]["mixing_weight"] == after_round_1[".mixing_weight"] > 0
    assert same_bytes(model, run(tmp_path / "unbroken", restart=False)[1])


def test_batch_norm_statistics_stay_personal_and_are_also_averaged(tmp_path):
    tasks = [Task(batch_norm_mlp, (blobs(20, 0)[0] + shift, blobs(20, 0)[1])) for shift in (0, 5)]
    model = train(FLAYER(), tasks, tmp_path, 2).model
    own = [load_file(path)["1.running_mean"] for path in tmp_path.glob("*/*/personal.*")]
    assert np.abs(own[0] - own[1]).max() > 0.5
    np.testing.assert_allclose(model["1.running_mean"], np.mean(own, axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "tasks", "cause"),
    [
        ({"flayer_head_layers": 4}, blob_tasks(), "only 3 of the model's modules"),
        ({"flayer_blocks": "0,2"}, blob_tasks(), "4.weight is in none of the blocks"),
        ({"flayer_blocks": "0,1,2,4"}, blob_tasks(), "no module 1 with parameters"),
        ({}, [least_squares([[1.0]], [1.0])], "give the Task a score"),
    ],
)
def test_what_cannot_work_is_refused_on_joining(settings, tasks, cause, tmp_path):
    with pytest.raises(NovalayerError, match=cause):
        train(FLAYER(**settings), tasks, tmp_path)
