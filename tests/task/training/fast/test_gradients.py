"""Each fast path's gradients and steps are those of plain PyTorch."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from task.config.plan import Plan
from task.models import cnn, fasttext
from task.task import Task
from task.training.batches import crop_and_flip
from task.training.devices import CPU
from task.training.fast.factored import FactoredAutograd
from task.training.fast.kernels import cnn_convolutions
from task.training.fast.kernels.cnn import CompiledCnn
from task.training.fast.manual_backward import SmallCnnGradients
from task.training.fast.recognition import is_cnn, runs_only_known_code
from task.training.learner import Learner
from task.training.loop import Autograd
from task.training.optimizers import LocalOptimizer, Sgd
from tests.support.processes import REPOSITORY, environment, run
from tests.support.toys import blobs, weights_of

PLANS = [{}, {"weight_decay": 0.1}, {"momentum": 0.5, "weight_decay": 0.1}]


def rng():
    return np.random.default_rng(0)


def assert_trains_as_torch_does(factory, data, options):
    learner = Learner(Task(lambda: factory().double(), data), CPU, rng())
    model = factory().double()
    model.load_state_dict(learner.model.state_dict())
    fit = learner.fit(Plan(lr=0.1, batch_size=4, epochs=2, shuffle=False, **options), rng())

    optimiser = torch.optim.SGD(model.parameters(), 0.1, **options)
    losses, hits = [], []
    for start in [*range(0, len(data[1]), 4)] * 2:
        inputs, labels = (torch.tensor(values[start : start + 4]) for values in data)
        optimiser.zero_grad()
        outputs = model(inputs)
        loss = nn.functional.cross_entropy(outputs, labels)
        loss.backward()
        for parameter in model.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        optimiser.step()
        losses.append(loss.item())
        hits += (outputs.argmax(1) == labels).tolist()
    for name, expected in weights_of(model).items():
        np.testing.assert_allclose(learner.weights([name])[name], expected, atol=1e-12)
    assert fit.loss == pytest.approx(np.mean(losses), 1e-5)
    assert fit.accuracy == np.mean(hits[len(data[1]) :])
    assert not any("forward" in vars(layer) for layer in learner.model.modules())


def stacked():
    """Large layers whose outputs are changed in place, that are called twice, and that are tied."""
    once, twice, tied, same = (nn.Linear(256, 256) for _ in range(4))
    same.weight = tied.weight
    layers = [once, nn.ReLU(inplace=True), twice, nn.Tanh(), twice, tied, nn.Tanh(), same]
    return nn.Sequential(nn.Linear(4, 256), *layers, nn.Linear(256, 3))


def hooked():
    model = stacked()
    model[1].weight.register_hook(lambda gradient: gradient.triu())
    return model


class SecondOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.energy = nn.Parameter(torch.zeros(4)), stacked()

    def forward(self, inputs):
        inputs += self.shift
        return torch.autograd.grad(self.energy(inputs).sum(), inputs, create_graph=True)[0]


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("factory", [stacked, hooked, SecondOrder])
def test_large_linear_layers(factory, options):
    inputs, labels = blobs(12, 0)
    assert_trains_as_torch_does(factory, (inputs.astype(np.float64), labels), options)
    assert runs_only_known_code(factory()) == (factory is stacked)


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: model.append(nn.Tanh())], ids=["plain", "changed"]
)
def test_fasttext_with_repeated_words_and_empty_texts(wrap, options):
    tokens = rng().integers(6, size=(12, 5))
    tokens[[0, 3, 7, 8, 9, 10, 11]] = 0
    assert_trains_as_torch_does(
        lambda: wrap(fasttext((5,), 3)), (tokens, np.arange(12) % 3), options
    )


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((1, 28, 28), 10),
        ((3, 32, 32), 3),
        ((2, 17, 23), 1),
        ((1, 16, 64), 11),
        ((3, 64, 64), 2),
        ((1, 20, 16), 17),
    ],
)
def test_the_cnns_own_loops_give_autograds_gradients(shape, count):
    torch.manual_seed(0)
    model, images, labels = cnn(shape, 4), torch.randn(count, *shape), torch.arange(count) % 4
    images[:, :, :9] = -1  # A flat background, where pooling has to break ties.
    outputs = model(images)
    loss = nn.functional.cross_entropy(outputs, labels)
    loss.backward()

    own_outputs, own_loss, gradients = CompiledCnn(model)(labels, images)
    torch.testing.assert_close(own_outputs, outputs)
    assert own_loss.item() == pytest.approx(loss.item(), 1e-5)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(gradients[name].to_dense(), parameter.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("augment", [None, crop_and_flip])
def test_a_learner_gets_the_same_with_and_without_the_cnns_loops(augment, monkeypatch):
    data = rng().normal(size=(12, 1, 20, 20)).astype(np.float32), np.arange(12) % 3
    calls, forward = [], CompiledCnn._forward
    monkeypatch.setattr(CompiledCnn, "_forward", lambda *a: calls.append(1) or forward(*a))

    def course(fast=True, hooked=False):
        task = Task(lambda: cnn((1, 20, 20), 3), data, data, augment=augment)
        learner = Learner(task, CPU, rng(), fast=fast)
        if hooked:
            learner.model.register_forward_hook(lambda *_: None)
        calls.clear()
        plan = Plan(lr=0.01, batch_size=5, epochs=1, weight_decay=0.1)
        learner.fit(plan, rng(), rates=lambda norms: {n: 0.01 / (1 + v) for n, v in norms.items()})
        before = learner.weights()
        learner.fit_head(learner.layout.head(1), plan, rng())
        after = learner.weights()
        scores = (*learner.score_both(before, after, rng()), learner.score(rng()))
        learner.load(before)
        scores += (learner.score(rng()),)
        # Three steps, the head's features, and two passes for the four scores.
        assert len(calls) == (6 if fast and not hooked else 0)
        return np.hstack([*(t.ravel() for t in after.values()), *(s.loss for s in scores)])

    np.testing.assert_allclose(course(), course(hooked=True), atol=2e-6)
    np.testing.assert_allclose(course(), course(fast=False), atol=2e-6)


def test_the_cnns_loops_take_only_the_cnn_that_they_were_written_for():
    images = torch.zeros(1, 1, 28, 28)
    model, wider, strided, poisoned = (cnn((1, 28, 28), 3) for _ in range(4))
    wider.conv1, strided.conv2.stride = nn.Conv2d(1, 40, 5), (2, 2)
    for other in (wider, strided, cnn((3, 28, 28), 3), cnn((1, 32, 32), 3), model.double()):
        assert not is_cnn(other, images)
    poisoned.conv1.weight.data[0] = torch.nan
    assert is_cnn(poisoned, images)
    assert CompiledCnn(poisoned)(torch.tensor([0]), images)[1].isnan()


@pytest.mark.parametrize(("shape", "count"), [((1, 8, 8), 10), ((3, 15, 9), 1), ((1, 4, 4), 3)])
def test_the_small_cnn_gets_autograds_bytes(shape, count):
    torch.manual_seed(0)
    model, images, labels = cnn(shape, 4), torch.randn(count, *shape), torch.arange(count) % 4
    plain = Autograd(model, nn.functional.cross_entropy, dict(model.named_parameters()))
    *expected, gradients = FactoredAutograd(model, plain, has_maps=False)(labels, images)
    *found, own = SmallCnnGradients(model)(labels, images)
    assert all(map(torch.equal, found, expected))
    assert list(own) == list(model.state_dict())
    for name, gradient in gradients.items():
        assert type(own[name]) is type(gradient)
        assert torch.equal(own[name].to_dense(), gradient.to_dense())


@pytest.mark.parametrize("corner", range(4))
def test_pooling_passes_a_nan_on_as_torch_does(corner):
    torch.manual_seed(0)
    model, images = cnn((1, 16, 16), 3), torch.randn(1, 1, 16, 16)
    images[0, 0, 15 * (corner // 2), 15 * (corner % 2)] = torch.nan  # Only one window sees it.
    first, second, _, _ = CompiledCnn(model)._forward(images.numpy())
    expected = nn.functional.max_pool2d(model.conv1(images), 2).relu().permute(0, 2, 3, 1)
    assert expected.isnan().sum() == 32
    np.testing.assert_allclose(first[0, :, :6, :6], expected.detach(), atol=1e-6)
    assert np.isnan(second[0]).all()


def test_winograds_matrices_convolve():
    signal, kernel = rng().normal(size=8), rng().normal(size=5)
    found = cnn_convolutions._A @ ((cnn_convolutions._G @ kernel) * (cnn_convolutions._B @ signal))
    np.testing.assert_allclose(found, np.correlate(signal, kernel), atol=1e-6)


class Delayed(LocalOptimizer):
    """Steps by the previous gradients, which therefore have to stay as they were."""

    def step(self, gradients, rates):
        for name, gradient in getattr(self, "previous", {}).items():
            self.parameters[name] -= self.plan.lr * gradient.to_dense().tanh()
        self.previous = gradients


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2},
        {"steps": 7, "drop_last": True, "weight_decay": 0.1},
        {"epochs": 1, "momentum": 0.5, "prox_mu": 0.5, "weight_decay": 0.1},
        {"epochs": 2, "batch_size": 17},
        {"epochs": 1, "batch_size": 1, "shuffle": False},
        {"epochs": 1, "batch_size": 50, "drop_last": True},
        {"seconds": 0},
        {"epochs": 1, "optimizer": Delayed},
        {"epochs": 1, "correction": {"fc1.weight": np.full((512, 128), 0.1, np.float32)}},
    ],
    ids="-".join,
)
def test_the_cnns_head_and_steps_follow_any_plan(options):
    data = rng().normal(size=(21, 3, 16, 20)).astype(np.float32), np.arange(21) % 3
    options = {"lr": 0.01, "batch_size": 5} | options
    optimizer, correction = options.pop("optimizer", Sgd), options.pop("correction", None)

    def course(fast):
        learner, generator = (
            Learner(Task(lambda: cnn((3, 16, 20), 3), data), CPU, rng(), fast=fast),
            rng(),
        )
        learner.optimizer_type = optimizer
        learner.fit_head(learner.layout.head(1), Plan(**options), generator)
        fit = learner.fit(Plan(**options), generator, correction=correction)
        return np.hstack([*(t.ravel() for t in learner.weights().values()), fit.loss])

    np.testing.assert_allclose(course(True), course(False), atol=2e-6)
    np.testing.assert_array_equal(course(True), course(True))


def test_the_cnns_loops_refuse_a_label_beyond_the_classes():
    data = np.zeros((2, 1, 16, 16), np.float32), np.array([0, 3])
    learner = Learner(Task(lambda: cnn((1, 16, 16), 3), data), CPU, rng())
    with pytest.raises(IndexError, match="out of range"):
        learner.fit(Plan(lr=1, batch_size=2, epochs=1), rng())
    with pytest.raises(IndexError, match="out of range"):
        learner.fit_head(learner.layout.head(1), Plan(lr=1, batch_size=2, epochs=1), rng())


@pytest.mark.slow
@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["own", "narrow"])
def test_the_compiled_loops_stay_within_their_arrays(processor, tmp_path):
    # With a cache of its own, or Numba would load the loops that check nothing.
    variables = environment(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path), **processor)
    chosen = "cnns or fasttext or pool or compiled_epochs"
    tests = [Path(__file__).parent, "-k", chosen, "-p", "no:cacheprovider"]
    assert " passed" in run(sys.executable, "-m", "pytest", *tests, env=variables, cwd=REPOSITORY)
    assert {"cnn_convolutions", "linear", "conv_pool", "fasttext", "perceptron"} <= {
        p.name.partition(".")[0] for p in tmp_path.rglob("*.nbi")
    }


def test_a_large_dropout_drops_what_torch_would():
    model = nn.Sequential(nn.Linear(4, 5000), nn.Dropout(0.3), nn.Linear(5000, 3))
    plain = Autograd(model, nn.functional.cross_entropy, dict(model.named_parameters()))
    inputs, labels, found = torch.randn(5, 4), torch.arange(5) % 3, []
    for step in (plain, FactoredAutograd(model, plain, has_maps=False)):
        torch.manual_seed(0)
        outputs, _, gradients = step(labels, inputs)
        found.append([outputs, *gradients.values(), torch.rand(1)])
    assert all(map(torch.equal, *found))
