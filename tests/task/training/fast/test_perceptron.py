"""Which models count as perceptrons, and that their steps are those of plain PyTorch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from task.config.plan import Plan
from task.models.builtin import linear, mlp
from task.task import Task
from task.training.devices import CPU
from task.training.fast.factored import FactoredAutograd
from task.training.fast.kernels import perceptron as kernels
from task.training.fast.manual_backward import PerceptronGradients
from task.training.fast.perceptron import perceptron_layers
from task.training.learner import Learner
from task.training.loop import Autograd
from task.training.optimizers import Adam

# No size is a multiple of a vector's, so that the loops run their remainders too.
SHAPE, WIDTH, HIDDEN = (3, 101), 303, 219
CALLS = []


class Usual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, 9)
        self.last, self.width, self.count, self.seen = nn.Linear(9, 5), WIDTH, 0, []

    def forward(self, x):
        return self.last(self.second(F.relu(self.first(x.flatten(1)))))


def with_forward(forward):
    return type("Own", (Usual,), {"forward": forward})


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, 5)])

    def forward(self, x):
        x = x.reshape(x.shape[0], -1)
        for layer in self.layers:
            x = torch.relu(layer(x))
        return x


def counting(self, x):
    self.count += 1
    return self.last(self.second(self.first(x.flatten(1))))


def changing_in_place(self, x):
    hidden = self.first(x.flatten(1))
    hidden.relu_()
    return self.last(self.second(hidden))


def with_own_relu():
    model = Usual()
    model.relu = lambda x: CALLS.append(1) or x.relu()
    return model


def tied():
    model = nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[2].weight = model[1].weight
    return model


def partly_frozen():
    model = Usual()
    model.first.requires_grad_(False)
    return model


PERCEPTRONS = {
    "usual": Usual,
    "looping": Looping,
    "mlp": lambda: mlp(SHAPE, 5),
    "linear": lambda: linear(SHAPE, 5),
    "view": with_forward(
        lambda m, x: m.last(m.second(m.first(x.view(-1, m.width)).relu_()).relu())
    ),
    "size": with_forward(lambda m, x: m.last(m.second(m.first(x.view(x.size(0), -1))))),
}
OTHER_FORWARDS = {
    "counting": counting,
    "in place": changing_in_place,
    "appending": lambda m, x: m.seen.append(1) or m.last(m.second(m.first(x.flatten(1)))),
    "global": lambda m, x: CALLS.append(1) or m.last(m.second(m.first(x.flatten(1)))),
    "random": lambda m, x: x if random.random() > 1 else m.last(m.second(m.first(x.flatten(1)))),
    "drawing": lambda m, x: x if torch.rand(1) > 1 else m.last(m.second(m.first(x.flatten(1)))),
    "by size": lambda m, x: x if x.size(0) == 7 else m.last(m.second(m.first(x.flatten(1)))),
    "scaling": lambda m, x: m.last(m.second(m.first(2 * x.flatten(1)))),
    "slicing": lambda m, x: m.last(m.second(m.first(x.flatten(1)))[:, :9]),
    "3-D": lambda m, x: m.last(m.second(m.first(x.view(-1, 1, WIDTH)))),
    "unused layer": lambda m, x: m.second(m.first(x.flatten(1))),
    "tanh": lambda m, x: m.last(m.second(m.first(x.flatten(1)).tanh())),
}
OTHERS = {name: with_forward(forward) for name, forward in OTHER_FORWARDS.items()} | {
    "own relu": with_own_relu,
    "tied": tied,
    "frozen": partly_frozen,
    "float64": lambda: Usual().double(),
    "other width": lambda: mlp((300,), 5),
    "one output": lambda: mlp(SHAPE, 1),
    "no bias": lambda: nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, 5, bias=False)),
    "dropout": lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(WIDTH, 5)),
    "rows apart": lambda: nn.Sequential(nn.Flatten(0, 1), nn.Linear(101, 5)),
}


def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("factory", PERCEPTRONS.values(), ids=PERCEPTRONS)
def test_a_perceptron_gets_autograds_bytes(factory):
    torch.manual_seed(0)
    model, inputs, labels = factory(), torch.randn(10, *SHAPE), torch.arange(10) % 4
    plain = Autograd(model, F.cross_entropy, dict(model.named_parameters()))
    *expected, gradients = FactoredAutograd(model, plain, has_maps=False)(labels, inputs)
    layers = perceptron_layers(model, inputs)
    *found, own = PerceptronGradients(layers, plain.parameters)(labels, inputs)
    assert all(map(torch.equal, found, expected))
    assert own.keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert type(own[name]) is type(gradient)
        assert torch.equal(own[name].to_dense(), gradient.to_dense())


@pytest.mark.parametrize("factory", OTHERS.values(), ids=OTHERS)
def test_a_model_that_may_do_more_is_no_perceptron_and_is_not_disturbed(factory):
    inputs = torch.randn(10, *SHAPE)
    assert perceptron_layers(Usual(), inputs)  # What is remembered of it must not carry over.
    model = factory()
    before = torch.get_rng_state(), random.getstate()
    assert not perceptron_layers(model, inputs)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert not any([CALLS, vars(model).get("seen"), vars(model).get("count")])


def course(factory, *, fast, plan, samples=21, optimizer=None, **options):
    data = rng().normal(size=(samples, *SHAPE)).astype(np.float32), np.arange(samples) % 5
    learner, generator = Learner(Task(factory, data), CPU, rng(), fast=fast), rng()
    learner.optimizer_type = optimizer or learner.optimizer_type
    fit = learner.fit(Plan(**{"lr": 0.05, "batch_size": 5} | plan), generator, **options)
    results = fit.steps, fit.loss, fit.accuracy or 0, generator.random()
    return np.hstack([*(t.ravel() for t in learner.weights().values()), *results])


@pytest.fixture
def compiled(monkeypatch):
    calls, fit = [], kernels.fit_perceptron
    monkeypatch.setattr(kernels, "fit_perceptron", lambda *a: calls.append(1) or fit(*a))
    return calls


@pytest.mark.parametrize("factory", [Usual, Looping])
@pytest.mark.parametrize(
    "plan",
    [
        {"epochs": 3},
        {"steps": 2},
        {"steps": 7, "drop_last": True, "weight_decay": 0.1},
        {"most_samples": 32},
        {"epochs": 2, "batch_size": 16},
        {"epochs": 1, "batch_size": 1, "shuffle": False, "lr": 0.002},
    ],
    ids="-".join,
)
def test_compiled_epochs_follow_the_plan(factory, plan, compiled):
    found = course(factory, fast=True, plan=plan)
    assert compiled
    np.testing.assert_allclose(found, course(factory, fast=False, plan=plan), atol=2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"plan": {"epochs": 1, "momentum": 0.5}},
        {"plan": {"epochs": 1, "prox_mu": 0.5}},
        {"plan": {"seconds": 0}},
        {"plan": {"epochs": 1, "batch_size": 17}},
        {"plan": {"epochs": 1, "drop_last": True}, "samples": 3},
        {"plan": {"steps": 1, "lr": 1e-6}, "optimizer": Adam},
        {"plan": {"epochs": 1}, "rates": lambda norms: dict.fromkeys(norms, 0.01)},
        {"plan": {"epochs": 1}, "correction": {"last.bias": np.ones(5, np.float32)}},
    ],
)
def test_what_the_loop_cannot_do_goes_step_by_step(options, compiled):
    found = course(Usual, fast=True, **options)
    assert not compiled
    np.testing.assert_allclose(found, course(Usual, fast=False, **options), atol=2e-6)


def test_a_hook_still_runs(compiled):
    seen = []

    def hooked():
        model = Usual()
        model.second.register_forward_hook(lambda *_: seen.append(1))
        return model

    course(hooked, fast=True, plan={"epochs": 1})
    assert (len(seen), compiled) == (4, [])


def test_compiled_epochs_pass_a_nan_on_and_refuse_a_label_beyond_the_classes(compiled):
    inputs, plan = np.ones((2, *SHAPE), np.float32), Plan(lr=0.1, batch_size=2, epochs=1)
    with pytest.raises(IndexError, match="out of range"):
        Learner(Task(Usual, (inputs, np.array([0, 5]))), CPU, rng()).fit(plan, rng())
    inputs[0, 0, 0] = np.nan
    learner = Learner(Task(Usual, (inputs, np.array([0, 4]))), CPU, rng())
    assert np.isnan(learner.fit(plan, rng()).loss)
    assert np.isnan(learner.weights()["first.weight"]).all()
    assert len(compiled) == 2
