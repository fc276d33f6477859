"""What the reference vectors do not cover of the methods that they are for, and FedBN."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from novalayer import (
    FLAYER,
    FedALA,
    FedAvg,
    FedBN,
    FedDBE,
    FedDyn,
    FedRep,
    FlayerNova,
    NovalayerError,
    Scaffold,
    Task,
)
from strategies.algorithms.fedala import has_settled
from task.models import cnn, resnet18
from task.training.device_model import CPU
from task.training.fast.cnn.network import CnnKernels
from task.training.feature_bias import FeatureBias
from task.training.layout import Layout
from task.training.learner import Learner
from task.training.plan import Plan
from tests.support.grid import lost, round_of
from tests.support.toys import (
    batch_norm_mlp,
    blob_tasks,
    blobs,
    first_weights,
    least_squares,
    mlp,
    same_bytes,
    train,
)


def personal(folder, client=0):
    return load_file(next(folder.glob(f"*/{client}/personal.safetensors")))


def test_flayer_nova_follows_its_equation_under_masks(tmp_path):
    """FLAYER's uploads are the clients' y_i, which flayer-nova's first round shares."""
    steps, sizes, sent = (1, 9, 3), (30, 20, 25), {}
    settings = {"flayer_mask": "all", "local_steps": dict(enumerate(steps)), "lr": 0.1}

    def network(client, request, deliver):
        reply = deliver()
        if "values" in reply.content:
            kept = np.unpackbits(reply.content["masks"]["2.weight"].numpy()).astype(bool)
            sent[int(client)] = kept, reply.content["values"]["2.weight"].numpy()
        return reply

    flayer = train(FLAYER(**settings), blob_tasks(sizes), tmp_path, 1, network=network).model
    joined = train(FlayerNova(**settings), blob_tasks(sizes), tmp_path, 1).model

    x, tau = first_weights(mlp)["2.weight"].ravel(), np.average(steps, weights=sizes)
    total, weight = np.zeros((2, x.size))
    for client, (kept, y) in sent.items():
        total[kept] += sizes[client] * tau / steps[client] * (x[kept] - y)
        weight[kept] += sizes[client]
    assert (weight == 0).any()
    expected = x - total / np.maximum(weight, 1)
    np.testing.assert_allclose(joined["2.weight"].ravel(), expected, atol=1e-7)
    assert np.array_equal(joined["4.weight"], flayer["4.weight"])


@pytest.mark.parametrize("mask", ["kernels", "all", "none"])
def test_with_equal_steps_flayer_nova_is_flayer(mask, tmp_path):
    tasks = blob_tasks(model=lambda: mlp().double())
    one, other = (
        train(kind(flayer_mask=mask, local_steps=3, lr=0.1), tasks, tmp_path, 4).model
        for kind in (FLAYER, FlayerNova)
    )
    for name, tensor in one.items():
        np.testing.assert_allclose(other[name], tensor, rtol=0, atol=1e-12)


def test_the_class_shares_are_in_the_personal_bias_and_not_in_the_upload(tmp_path):
    inputs, _ = blobs(7, 0)
    task = Task(mlp, (inputs, np.array([0] * 6 + [2])))
    model = train(FLAYER(flayer_prior=2, lr=1e-12), [task], tmp_path).model
    logs, start = np.log([7, 1, 2]), first_weights(mlp)["4.bias"]
    np.testing.assert_allclose(model["4.bias"], start, atol=1e-6)
    np.testing.assert_allclose(personal(tmp_path)["4.bias"], start + 2 * (logs - logs.mean()), 1e-5)


def test_class_shares_need_classes_and_a_bias(tmp_path):
    lines = Task(lambda: nn.Linear(4, 1), blobs(9, 0), objective="regression")
    without = Task(lambda: nn.Linear(4, 3, bias=False), blobs(9, 0))
    for task, cause in ((lines, "the objective classes"), (without, "a last layer whose bias")):
        with pytest.raises(NovalayerError, match=f"class shares needs {cause}"):
            train(FLAYER(flayer_prior=1), [task], tmp_path)


@pytest.mark.parametrize("algorithm", [Scaffold, FedDyn])
def test_a_lost_upload_leaves_no_trace_at_its_client(algorithm, tmp_path):
    tasks = [least_squares([[1]] * n, [b] * n) for n, b in ((1, 4), (3, 8), (4, 100))]
    start = {"weight": np.zeros((1, 1))}
    lossy = train(algorithm(lr=0.1, drop_upload=0.4), tasks, tmp_path / "a", 9, start=start)
    assert sum(len(row.dropped) for row in lossy.rows) > 5

    def never_arrives(client, request, deliver):
        number = round_of(request)
        is_lost = 0 < number <= 9 and client in lossy.rows[number - 1].dropped
        return lost(request) if is_lost else deliver()

    strategy = algorithm(lr=0.1, max_skipped_rounds=9)
    idle = train(strategy, tasks, tmp_path / "b", 9, start=start, network=never_arrives)
    assert same_bytes(idle.model, lossy.model)

    clients = lossy.state.progress.clients.items()
    files = [next(tmp_path.glob(f"a/*/{c}/state-{own.version}.*")) for c, own in clients]
    at_server = (lossy.state.auxiliary or lossy.state.memory)["weight"]
    assert at_server == pytest.approx(np.mean([load_file(file)["weight"] for file in files]))


def test_fedbn_finds_batch_norm_by_its_type():
    found = Layout.of(resnet18((3, 32, 32), 10)).of_batch_norm
    assert {"layer2.0.downsample.1.weight", "bn1.running_mean"} <= set(found)
    assert len(found) == 20 * 5


def test_fedbn_keeps_batch_norm_at_the_clients_and_is_fedavg_without_it(tmp_path):
    start = first_weights(batch_norm_mlp)
    model = train(FedBN(), blob_tasks(model=batch_norm_mlp), tmp_path / "a").model
    norm = {name for name in start if name.startswith("1.")}
    assert {name for name in start if np.array_equal(model[name], start[name])} - {"0.bias"} == norm
    assert personal(tmp_path / "a").keys() == norm
    assert same_bytes(*(train(kind(), blob_tasks(), tmp_path).model for kind in (FedBN, FedAvg)))


def test_fedreps_frozen_base_stays_in_training_mode(tmp_path):
    train(FedRep(fedrep_head_epochs=2), blob_tasks((30,), batch_norm_mlp), tmp_path, 1)
    assert personal(tmp_path)["1.num_batches_tracked"] == 3 * (2 + 1)


@pytest.mark.parametrize(
    ("strategy", "model", "cause"),
    [
        (FedRep(), lambda: nn.Linear(4, 3), "all that this model trains is its head"),
        (FedALA(fedala_tensors=7), mlp, "the model trains only 6"),
        (FedDBE(), lambda: mlp().append(nn.LayerNorm(3)), "ends in an nn.Linear"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(strategy, model, cause, tmp_path):
    with pytest.raises(NovalayerError, match=cause):
        train(strategy, blob_tasks(model=model), tmp_path)


def test_fedalas_first_blend_ends_when_its_loss_is_steady_or_at_the_cap():
    assert [has_settled([1.0] * count) for count in (10, 11)] == [False, True]
    assert has_settled([9.0] + [1.09, 0.91] * 5)
    assert not has_settled([9.0] + [1.11, 0.89] * 5)
    assert has_settled([0.0, 9.0] * 50)


def test_feddbe_warms_up_again_if_nobody_answered(tmp_path):
    def network(client, request, deliver):
        return lost(request) if round_of(request) == 1 else deliver()

    outcome = train(FedDBE(), blob_tasks(), tmp_path, 2, network=network)
    assert [row.aggregated for row in outcome.rows] == [[], ["0", "1", "2"]]
    assert outcome.state.auxiliary["consensus"].any()


def test_the_cnns_loops_train_a_feature_bias_as_autograd_does(monkeypatch):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(23, 1, 16, 16)).astype(np.float32), rng.integers(3, size=23)
    task, tails = Task(lambda: cnn((1, 16, 16), 3), samples), []
    call = CnnKernels.__call__
    monkeypatch.setattr(CnnKernels, "__call__", lambda *a: tails.append(a[0]._tail) or call(*a))

    def trained(fast):
        learner = Learner(task, CPU, np.random.default_rng(1), fast=fast)
        features = FeatureBias(learner, 0.3, np.full(512, 0.1, "f4"), (np.ones(512, "f4"), 50))
        fit = learner.fit(
            Plan(lr=0.05, batch_size=10, epochs=1), np.random.default_rng(2), features=features
        )
        return learner.weights() | {"b": features.bias(), "r": features.mean(), "loss": fit.loss}

    tuned, plain = trained(fast=True), trained(fast=False)
    assert len(tails) == 3
    assert all(tails)
    torch.testing.assert_close(tuned, plain, atol=1e-5, rtol=1e-5)
