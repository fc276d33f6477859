"""A model of the user's own trains as it does in plain PyTorch, whatever its forward pass does."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, max_pool2d, relu
from torch.utils.checkpoint import checkpoint

from task.config.plan import Plan
from task.task import Task
from task.training.devices import CPU
from task.training.fast.kernels.conv_pool import FusedConvPool
from task.training.fast.kernels.linear import SparseLinear
from task.training.learner import Learner
from task.training.loop import Autograd

STEPS = 3


@pytest.mark.parametrize(
    ("maps", "weight", "stride", "padding", "has_relu"),
    [
        ((3, 1, 28, 28), (32, 1, 5, 5), (1, 1), (0, 0), True),
        ((2, 32, 12, 12), (64, 32, 5, 5), (1, 1), (0, 0), False),
        ((1, 3, 17, 23), (6, 3, 3, 3), (1, 1), (1, 1), True),
        ((3, 3, 11, 9), (40, 3, 3, 3), (2, 1), (0, 2), False),
        ((2, 5, 9, 3), (1, 5, 7, 2), (1, 1), (0, 0), False),
    ],
)
def test_the_fused_max_pool_gives_autograds_gradients(maps, weight, stride, padding, has_relu):
    torch.manual_seed(0)
    inputs = [torch.randn(maps), torch.randn(weight) / np.prod(weight[1:]), torch.randn(weight[0])]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    expected = max_pool2d(torch.conv2d(*inputs, stride, padding), 2)
    expected = expected.relu() if has_relu else expected
    found = FusedConvPool.apply(*inputs, stride, padding, has_relu)
    incoming = dropout(torch.randn(expected.shape)) / expected[:, 0].numel()
    torch.testing.assert_close(found, expected)
    ours, torchs = (torch.autograd.grad(y, inputs, incoming) for y in (found, expected))
    torch.testing.assert_close(ours, torchs)
    assert all(gradient.is_contiguous() for gradient in ours)  # An optimiser may take a view.


class Own(nn.Module):
    """`middle` takes the model and the first convolution's outputs, and halves their sides."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.calls = middle, 0
        self.conv1, self.norm = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.conv2 = nn.Conv2d(6, 6, 3, padding=1, bias=False)
        self.fc1, self.fc2 = nn.Linear(96, 700), nn.Linear(700, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        self.seen = self.seen + 1
        hidden = self.middle(self, self.conv1(dropout(images.mul_(2), 0.1)))
        hidden = max_pool2d(self.conv2(hidden), kernel_size=(2, 2)).relu_()
        return self.fc2(relu(self.fc1(hidden.view(-1, 96))))


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(_, maps):
        return maps * 1

    @staticmethod
    def backward(_, incoming):
        return -incoming.view(len(incoming), -1).view_as(incoming)


def usual(_, maps):
    relu(maps, inplace=True)
    return max_pool2d(maps, 2, 2)


def normed(model, maps):
    return dropout(max_pool2d(model.norm(maps).relu(), 2))


def skipping(_, maps):
    return max_pool2d(maps.relu(), 2) + maps.mean((2, 3), keepdim=True)


def overlapping(_, maps):
    return max_pool2d(maps, 3, 2, 1)


def aliased(_, maps):
    maps.view(len(maps), -1)[:, :100] *= 3
    return max_pool2d(maps, 2)


def strided(_, maps):
    pooled = max_pool2d(maps, 2)
    return pooled.as_strided(pooled.shape, (384, 64, 1, 8)).contiguous() * pooled.stride(3)


def partly_frozen(_, maps):
    with torch.no_grad():
        return max_pool2d(relu(maps), 2)


def tied(model, maps):
    return model.conv2(max_pool2d(maps, 2))


def keeping(model, maps):
    model.kept = maps
    return max_pool2d(maps, 2)


def changing_its_mind(model, maps):
    pooled = max_pool2d(maps, 2)
    return model.norm(pooled) + (maps.mean() if model.seen > 1 else 0)


def keeping_later(model, maps):
    model.kept = maps if model.calls > 1 else model.seen
    return max_pool2d(maps, 2)


def hooking(_, maps):
    maps.register_hook(lambda gradient: gradient.view(-1).roll(1).view_as(gradient))
    return max_pool2d(maps, 2)


def retaining(model, maps):
    pooled, model.kept = max_pool2d(maps, 2), maps
    maps.retain_grad()
    return pooled


def checkpointed(model, maps):
    return checkpoint(lambda x: max_pool2d(model.conv2(x).relu(), 2), maps, use_reentrant=False)


def flipping(_, maps):
    return Flip.apply(max_pool2d(maps, 2))


def course(factory, side=16, **options):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4 * STEPS, 3, side, side)), np.arange(4 * STEPS) % 3
    learner = Learner(Task(factory, data), CPU, rng, **options)
    fit = learner.fit(Plan(lr=0.02, batch_size=4, epochs=1), rng)
    return learner.model, np.hstack([*(t.ravel() for t in learner.weights().values()), fit.loss])


@pytest.fixture
def counts(monkeypatch):
    """How often the fused operation ran, and how many steps were plain."""
    counts, apply, step = Counter(), FusedConvPool.apply, Autograd.__call__
    monkeypatch.setattr(FusedConvPool, "apply", lambda *a: counts.update(["fused"]) or apply(*a))
    monkeypatch.setattr(Autograd, "__call__", lambda *a: counts.update([type(a[0])]) or step(*a))
    return counts


@pytest.mark.parametrize(
    ("middle", "at_first", "later"),
    [
        (usual, 2, 2),
        (normed, 1, 1),
        (skipping, 2, 1),
        (overlapping, 1, 1),
        (aliased, 1, 1),
        (strided, 2, 2),
        (partly_frozen, 1, 1),
        (tied, 1, 1),
        (keeping, 2, 1),
        (flipping, 2, 2),
    ],
)
def test_only_what_the_model_never_sees_stays_fused(middle, at_first, later, counts):
    model, weights = course(lambda: Own(middle))
    fused = at_first + later * (STEPS - 1)
    assert (counts["fused"], counts[Autograd], model.calls) == (fused, 0, STEPS)
    counts.clear()
    np.testing.assert_allclose(weights, course(lambda: Own(middle), fast=False)[1], atol=2e-6)
    assert counts == {Autograd: STEPS}


@pytest.mark.parametrize(
    "middle", [changing_its_mind, keeping_later, hooking, retaining, checkpointed]
)
def test_a_step_that_the_fast_path_cannot_take_leaves_no_trace(middle, counts):
    model, weights = course(lambda: Own(middle))
    assert counts[Autograd] >= STEPS - 1
    assert model.calls == STEPS
    assert not getattr(model, "kept", model.seen).is_meta
    np.testing.assert_allclose(weights, course(lambda: Own(middle), fast=False)[1], atol=2e-6)


def test_a_model_with_a_hook_is_left_alone(counts):
    hooked = Own(usual)
    hooked.conv1.register_forward_hook(lambda *_: None)
    course(lambda: hooked)
    assert counts == {Autograd: STEPS}


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("middle", "fused", "plain"),
    [
        (lambda: [nn.ReLU(), nn.MaxPool2d(2)], [3, 3], [0, 0]),
        (lambda: [nn.BatchNorm2d(32), nn.MaxPool2d(3, 2, 1), nn.ReLU(True)], [0, 0], [0, 2]),
        (lambda: [nn.AvgPool2d(2)], [0, 0], [2, 2]),
    ],
)
def test_dropout_finds_the_maps_in_the_models_own_order(middle, fused, plain, order, counts):
    def factory():
        layers = *middle(), nn.Dropout(), nn.Flatten(), nn.Linear(2048, 3)
        return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *layers).to(memory_format=order)

    weights, which = course(factory)[1], order is torch.channels_last
    assert (counts["fused"], counts[Autograd]) == (fused[which], plain[which])
    np.testing.assert_allclose(weights, course(factory, fast=False)[1], atol=1e-5)


@pytest.mark.parametrize("filters", [4, 5, 9])
def test_a_large_layer_after_a_fused_convolution_skips_the_zeros(filters, monkeypatch):
    def factory():
        head = nn.Linear(filters * 16, 1100), nn.ReLU(True), nn.Linear(1100, 3)
        return nn.Sequential(nn.Conv2d(3, filters, 3, 2, 1), nn.MaxPool2d(2), nn.Flatten(), *head)

    seen, apply = [], SparseLinear.apply
    monkeypatch.setattr(SparseLinear, "apply", lambda *a: seen.append(a) or apply(*a))
    weights = course(factory)[1]
    assert len(seen) == STEPS
    np.testing.assert_allclose(weights, course(factory, fast=False)[1], atol=2e-6)


def test_small_images_keep_plain_pytorchs_bytes():
    def factory():
        return Own(lambda _, maps: maps.relu())

    np.testing.assert_array_equal(course(factory, 8)[1], course(factory, 8, fast=False)[1])


def test_the_models_own_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        course(lambda: Own(lambda *_: 1 / 0))


def test_an_input_that_is_overwritten_gets_torchs_own_error():
    class Slip(nn.Linear):
        def forward(self, x):
            x += super().forward(x)
            return x

    def factory():
        return nn.Sequential(nn.Flatten(), nn.Linear(768, 256), Slip(256, 256), nn.Linear(256, 3))

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        course(factory)


def test_a_repeated_step_draws_the_same_noise_and_moves_a_frozen_average_once():
    def noisy(model, maps):
        model.average.data.lerp_(maps.detach().mean(), 0.5)
        return hooking(model, maps + torch.randn(maps.shape, generator=model.noise))

    def factory():
        model = Own(noisy)
        model.noise = torch.Generator().manual_seed(1)
        model.average = nn.Parameter(torch.ones(()), requires_grad=False)
        return model

    np.testing.assert_allclose(course(factory)[1], course(factory, fast=False)[1], atol=2e-6)
