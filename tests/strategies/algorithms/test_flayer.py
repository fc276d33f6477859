"""FLAYER's five steps, its personal models, and its class shares."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from novalayer import (
    FLAYER,
    FedAvg,
    NovalayerError,
    Task,
)
from strategies.algorithms.flayer import block_rates
from strategies.runtime.state import ServerState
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


def test_only_the_middle_blocks_rates_follow_their_gradients():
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


def test_the_mixing_weight_is_the_chosen_accuracy_of_the_round_before(tmp_path):
    def second_weight(mixing):
        rows = train(FLAYER(lr=0.3, flayer_mixing=mixing), [task], tmp_path, 2).rows
        assert rows[0].clients["0"]["mixing_weight"] == 0
        return rows[1].clients["0"]["mixing_weight"]

    def score(outputs, targets):
        return torch.full((len(targets),), 0.25 if len(targets) == 7 else 0.5)

    task = Task(mlp, blobs(30, 0), blobs(7, 1), score=score)
    assert [second_weight(m) for m in ("train-accuracy", "test-accuracy", "none")] == [0.5, 0.25, 0]


@pytest.mark.parametrize(("steps", "expected"), [(2, 0.5), (3, 1 / 3), (4, 1 / 3), (8, 1 / 3)])
def test_the_mixing_weight_rests_on_the_last_epochs_worth_of_steps(steps, expected, tmp_path):
    # Of the three batches, only the first scores. Step 4 starts an epoch with that one.
    data = blobs(30, 0)[0], np.arange(30) // 10
    task = Task(mlp, data, score=lambda _, targets: targets == 0)
    rows = train(FLAYER(local_steps=steps, batch_order="file"), [task], tmp_path, 2).rows
    assert rows[1].clients["0"]["mixing_weight"] == pytest.approx(expected)


@pytest.mark.parametrize(("epochs", "layers", "own"), [(0, 1, ""), (1, 1, "4"), (2, 2, "24")])
def test_a_personal_model_is_the_global_one_after_the_head_epochs(epochs, layers, own, tmp_path):
    settings = {"flayer_head_epochs": epochs, "flayer_head_layers": layers, "flayer_mixing": "none"}
    [task] = tasks = blob_tasks((20,))
    shared = train(FLAYER(lr=0.5, batch_size=20, **settings), tasks, tmp_path, 1).model

    model = mlp()
    model.load_state_dict({name: torch.tensor(tensor) for name, tensor in shared.items()})
    head = {name: p for name, p in model.named_parameters() if name[0] in own}
    for _ in range(epochs):
        model.zero_grad()
        inputs, labels = map(torch.tensor, task.train)
        nn.functional.cross_entropy(model(inputs), labels).backward()
        torch.optim.SGD(head.values(), 0.5 / 5).step()
    personal = load_file(*tmp_path.glob("*/0/personal.safetensors"))
    assert personal.keys() == head.keys()
    for name, parameter in head.items():
        np.testing.assert_allclose(personal[name], parameter.detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("option", "order"),
    [({}, "024"), ({"flayer_gain": 3}, "024"), ({"flayer_blocks": "0,4,2"}, "042")],
    ids=str,
)
def test_each_block_steps_at_its_own_rate(option, order, tmp_path):
    strategy = FLAYER(lr=0.1, batch_size=20, flayer_head_epochs=0, flayer_mask="none", **option)
    [task] = tasks = blob_tasks((20,))
    start, trained = first_weights(mlp), train(strategy, tasks, tmp_path, 1).model

    model = mlp()
    model.load_state_dict({name: torch.tensor(tensor) for name, tensor in start.items()})
    inputs, labels = map(torch.tensor, task.train)
    nn.functional.cross_entropy(model(inputs), labels).backward()
    boosts = [1 + np.log1p(1 / p.grad.norm().item()) / 2 for p in model[int(order[1])].parameters()]
    middle = option.get("flayer_gain", 1) * 0.1 * np.mean(boosts)
    rates = dict(zip(order, (0.1, middle, 0.02), strict=True))
    for name, parameter in model.named_parameters():
        expected = start[name] - rates[name[0]] * parameter.grad.numpy()
        np.testing.assert_allclose(trained[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("option", "sizes"),
    [({}, [10, 10, 5]), ({"batch_order": "file"}, [10, 10, 5]), ({"last_batch": "drop"}, [10, 10])],
    ids=str,
)
def test_the_batches_follow_their_settings(option, sizes, tmp_path):
    batches = []

    def loss(outputs, targets):
        batches.append(targets.tolist())
        return outputs.sum()

    task = Task(mlp, (blobs(25, 0)[0], np.arange(25)), loss=loss)
    train(FLAYER(flayer_head_epochs=0, **option), [task], tmp_path, 1)
    seen = [row for batch in batches for row in batch]
    assert list(map(len, batches)) == sizes
    assert len(set(seen)) == len(seen)
    assert (seen == sorted(seen)) == ("batch_order" in option)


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
    trained = [
        load_file(max(own.glob("state-*")))["1.running_mean"] for own in tmp_path.glob("*/*")
    ]
    np.testing.assert_allclose(model["1.running_mean"], np.mean(trained, axis=0), atol=1e-6)


def test_statistics_that_lag_behind_the_weights_do_not_blow_up_the_head(tmp_path):
    def deep():
        layers = [layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
        for linear in layers[::2]:
            linear.weight.detach().mul_(20)  # In training mode, BatchNorm undoes this.
        return nn.Sequential(*layers, nn.Linear(4, 3))

    model = train(FLAYER(lr=0.1), blob_tasks((20, 20), deep), tmp_path, 2).model
    assert np.abs(model["8.weight"]).max() < 1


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


def test_the_class_shares_are_in_the_personal_bias_and_not_in_the_upload(tmp_path):
    inputs, _ = blobs(7, 0)
    task = Task(mlp, (inputs, np.array([0] * 6 + [2])))
    model = train(FLAYER(flayer_prior=2, lr=1e-12), [task], tmp_path).model
    logs, start = np.log([7, 1, 2]), first_weights(mlp)["4.bias"]
    np.testing.assert_allclose(model["4.bias"], start, atol=1e-6)
    personal = load_file(*tmp_path.glob("*/0/personal.safetensors"))
    np.testing.assert_allclose(personal["4.bias"], start + 2 * (logs - logs.mean()), 1e-5)


def test_class_shares_need_classes_and_a_bias(tmp_path):
    lines = Task(lambda: nn.Linear(4, 1), blobs(9, 0), objective="regression")
    without = Task(lambda: nn.Linear(4, 3, bias=False), blobs(9, 0))
    for task, cause in ((lines, "the objective classes"), (without, "a last layer whose bias")):
        with pytest.raises(NovalayerError, match=f"class shares needs {cause}"):
            train(FLAYER(flayer_prior=1), [task], tmp_path)
