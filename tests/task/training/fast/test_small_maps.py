"""Convolutions by taps give the results, the gradients and the steps of plain PyTorch."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from task.config.plan import Plan
from task.models.builtin import resnet18, vgg11
from task.task import Task
from task.training.devices import CPU
from task.training.fast import small_maps
from task.training.fast.factored import FactoredAutograd
from task.training.fast.small_maps import ConvolutionByTaps, TapGradient, with_taps
from task.training.learner import Learner
from task.training.loop import Autograd

FORMATS = (torch.contiguous_format, torch.channels_last)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(small_maps, "_FEWEST_WEIGHTS", 0)


def compare(model, images):
    """Check one step against plain autograd, and return the weights that went by taps."""

    def loss(outputs, _):
        return outputs.sin().sum()

    plain = Autograd(model, loss, dict(model.named_parameters()))
    outputs, _, gradients = plain(images, images)
    found, _, own = FactoredAutograd(model, plain, has_maps=True)(images, images)
    torch.testing.assert_close(found, outputs)
    assert [found.is_contiguous(memory_format=order) for order in FORMATS] == [
        outputs.is_contiguous(memory_format=order) for order in FORMATS
    ]
    torch.testing.assert_close({name: each.to_dense() for name, each in own.items()}, gradients)
    torch.testing.assert_close(
        Autograd(with_taps(model), loss, plain.parameters)(images, images)[2], gradients
    )
    return {name for name, gradient in own.items() if isinstance(gradient, TapGradient)}


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"),
    [
        ((1, 1), 3, 1, 1),
        ((2, 2), 3, 1, 1),
        ((2, 2), 3, 2, 1),
        ((4, 4), 3, 1, 1),
        ((7, 4), 3, 2, 1),
        ((5, 3), (2, 3), (3, 1), (0, 2)),
        ((2, 2), 1, 1, 1),
        ((4, 4), 1, 2, 0),
        ((5, 5), 5, 1, 0),
    ],
)
def test_any_geometry_in_either_memory_format(size, kernel, stride, padding, any_size):
    torch.manual_seed(0)
    for of_maps, of_weights, bias, count in product(FORMATS, FORMATS, (True, False), (1, 3)):
        layer = nn.Conv2d(4, 5, kernel, stride, padding, bias=bias).to(memory_format=of_weights)
        images = torch.randn(count, 4, *size).double().contiguous(memory_format=of_maps)
        assert compare(nn.Sequential(nn.PReLU(), layer).double(), images) == {"1.weight"}


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"dilation": 2}, {"padding": "same"}, {"padding": 3}],
    ids=str,
)
def test_other_convolutions_are_left_to_torch(options, any_size):
    model = nn.Sequential(nn.PReLU(), nn.Conv2d(4, 6, 3, **{"padding": 1} | options)).double()
    assert not compare(model, torch.randn(2, 4, 3, 3).double())


def test_layers_that_are_frozen_repeated_or_changed_in_place(any_size):
    torch.manual_seed(0)
    first, once, twice, wrapped = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))
    wrapped.padding_mode = "circular"
    model = nn.Sequential(first, once, nn.ReLU(inplace=True), twice, twice, wrapped).double()
    assert compare(model, torch.randn(2, 4, 2, 2).double()) == {"1.weight", "5.weight"}

    once.weight.requires_grad_(False)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    plain = Autograd(model, lambda outputs, _: outputs.sum(), trained)
    images = torch.randn(2, 4, 2, 2).double()
    assert set(FactoredAutograd(model, plain, has_maps=True)(images, images)[2]) == set(trained)


def test_second_derivatives(any_size):
    layer = nn.Conv2d(2, 3, 3, padding=1).double()
    images = torch.randn(2, 2, 2, 3).double().requires_grad_()

    def convolve(images, weight):
        return torch.func.functional_call(layer, {"weight": weight}, images)

    assert torch.autograd.gradgradcheck(with_taps(convolve), (images, layer.weight))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh(), nn.Flatten())
        self.fc = nn.Linear(8, 3)

    def forward(self, images):
        return self.fc(checkpoint(self.block, images, use_reentrant=False))


@pytest.mark.parametrize("penalty", [None, lambda batch: batch.features.sum()])
def test_a_model_that_recomputes_its_maps_trains_as_without_fast_paths(penalty, any_size):
    data = np.random.default_rng(0).normal(size=(4, 2, 2, 2)), np.arange(4) % 3

    def trained(fast):
        rng = np.random.default_rng(0)
        learner = Learner(Task(Checkpointed, data), CPU, rng, fast=fast)
        learner.fit(Plan(lr=0.1, batch_size=2, epochs=1), rng, penalty=penalty)
        return learner.weights()

    np.testing.assert_equal(trained(fast=True), trained(fast=False))


def test_a_head_and_a_penalty_train_as_without_fast_paths(monkeypatch):
    data = np.random.default_rng(0).normal(size=(4, 1, 32, 32)), np.arange(4) % 3
    calls, apply = [], ConvolutionByTaps.apply
    monkeypatch.setattr(ConvolutionByTaps, "apply", lambda *a: calls.append(1) or apply(*a))

    def trained(fast):
        rng, task = np.random.default_rng(0), Task(lambda: resnet18((1, 32, 32), 3).double(), data)
        learner, plan = Learner(task, CPU, rng, fast=fast), Plan(lr=0.001, batch_size=4, epochs=1)
        learner.fit_head(learner.layout.head(1), plan, rng)
        learner.fit(plan, rng, penalty=lambda batch: batch.features.square().mean())
        return np.hstack([tensor.ravel() for tensor in learner.weights().values()])

    assert np.abs(trained(fast=True) - trained(fast=False)).max() < 1e-9
    assert len(calls) == 2 * 8


@pytest.mark.parametrize(
    ("build", "side", "options"),
    [
        (resnet18, 8, {}),
        (resnet18, 32, {"momentum": 0.5, "prox_mu": 0.1}),
        (vgg11, 32, {"weight_decay": 0.1}),
    ],
)
def test_the_built_in_models_train_as_without_fast_paths(build, side, options, monkeypatch):
    data = np.random.default_rng(0).normal(size=(8, 3, side, side)), np.arange(8) % 3
    steps, add_to = [], TapGradient.add_to
    monkeypatch.setattr(TapGradient, "add_to", lambda *a: steps.append(1) or add_to(*a))

    def trained(fast):
        rng, task = np.random.default_rng(0), Task(lambda: build((3, side, side), 3).double(), data)
        learner = Learner(task, CPU, rng, fast=fast)
        learner.fit(Plan(lr=0.001, batch_size=4, epochs=1, **options), rng)
        return np.hstack([tensor.ravel() for tensor in learner.weights().values()])

    assert np.abs(trained(fast=True) - trained(fast=False)).max() < 1e-9
    assert len(steps) == 2 * {resnet18: 8, vgg11: 4}[build]
