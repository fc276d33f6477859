"""A frozen base runs once, and the head trains as it would on the whole model."""

import numpy as np
import pytest
import torch
from torch import nn

from task.config.plan import Plan
from task.models import cnn, resnet18
from task.task import Task
from task.training.devices import CPU
from task.training.fast.paths import CachedFeatures
from task.training.learner import Learner
from tests.support.toys import mlp


def rng():
    return np.random.default_rng(0)


class Untraceable(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(inputs) if len(inputs) else inputs


def in_eval(model):
    """Freeze BatchNorm's statistics, since features can be cached only then."""
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)
    return model


@pytest.mark.parametrize(("factory", "layers"), [(cnn, 1), (resnet18, 2)])
def test_cached_features_fit_the_head_as_the_whole_model_would(factory, layers):
    data = rng().normal(size=(24, 1, 8, 8)), np.arange(24) % 3

    def fitted(build, is_cut):
        learner = Learner(
            Task(lambda: build(in_eval(factory((1, 8, 8), 3).double())), data), CPU, rng()
        )
        head, before = learner.layout.head(layers), learner.weights()
        split = CachedFeatures().split(learner.model.eval(), head, torch.tensor(data[0]))
        assert bool(split) == is_cut
        learner.fit_head(head, Plan(lr=0.1, batch_size=8, epochs=1), rng())
        changed = {n: t for n, t in learner.weights().items() if not np.array_equal(t, before[n])}
        assert {n.rpartition(".")[0] for n in changed} == set(learner.layout.layers[-layers:])
        assert all(parameter.requires_grad for parameter in learner.model.parameters())
        return np.hstack([tensor.ravel() for tensor in changed.values()])

    np.testing.assert_allclose(fitted(lambda m: m, True), fitted(Untraceable, False), atol=1e-9)


def test_a_model_that_tracing_would_change_is_not_split():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.base, self.head = 0, nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, inputs):
            self.calls += 1
            return self.head(self.base(inputs) * self.calls)

    assert CachedFeatures().split(mlp(), ["4.weight"], torch.ones(5, 4))
    assert CachedFeatures().split(Counting(), ["head.weight"], torch.ones(5, 4)) is None


@pytest.mark.parametrize(
    ("factory", "changed", "passes"), [(cnn, "fc.bias", 1), (resnet18, "bn1.running_mean", 2)]
)
def test_two_models_share_a_pass_only_through_what_they_have_in_common(factory, changed, passes):
    data = rng().normal(size=(100, 1, 8, 8)), np.arange(100) % 3
    learner = Learner(Task(lambda: factory((1, 8, 8), 3), data, data), CPU, rng())
    one = learner.weights()
    other = one | {changed: one[changed] + np.linspace(0, 1, len(one[changed]), dtype=np.float32)}
    separately = []
    for weights in (one, other):
        learner.load(weights)
        separately.append(learner.score(rng()))

    rows = []
    learner.model.conv1.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[0]))
    assert list(learner.score_both(one, other, rng())) == separately
    assert separately[0] != separately[1]
    assert sum(rows) // 100 == passes


def tied_head():
    twice = nn.Linear(8, 8)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), twice, nn.Tanh(), twice)


@pytest.mark.parametrize(
    ("factory", "traces"),
    [
        (lambda: cnn((1, 8, 8), 3), 0),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3)), 0),
        (tied_head, 1),
    ],
)
def test_a_known_last_layer_is_fitted_to_the_same_bytes_untraced(factory, traces, monkeypatch):
    data = rng().normal(size=(23, 1, 8, 8)), np.arange(23) % 3
    calls, trace = [], torch.fx.symbolic_trace
    monkeypatch.setattr(torch.fx, "symbolic_trace", lambda model: calls.append(1) or trace(model))

    def fitted():
        learner, plan = (
            Learner(Task(factory, data), CPU, rng()),
            Plan(lr=0.1, batch_size=5, epochs=2),
        )
        learner.fit_head(learner.layout.head(1), plan, rng())
        return learner.weights()

    found = fitted()
    assert len(calls) == traces
    monkeypatch.delattr("task.training.fast.paths.CpuPaths._divide")
    np.testing.assert_equal(found, fitted())
    assert len(calls) == traces + 1
