"""Each shortcut gives what plain PyTorch gives."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from task.definition import Task
from task.learner import CPU, Learner, weights_of
from task.models import cnn, fasttext, resnet18
from task.plan import Plan
from tests.support.toys import blobs, mlp

PLANS = [{}, {"weight_decay": 0.1}, {"momentum": 0.5, "weight_decay": 0.1}]


def rng():
    return np.random.default_rng(0)


def assert_trains_as_torch_does(factory, data, options):
    learner = Learner(Task(lambda: factory().double(), data), CPU, rng())
    model = copy.deepcopy(learner.model)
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


class Awkward(nn.Module):
    """Large layers that are changed in place, called twice, used directly, and not used."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 256), nn.Linear(256, 3)
        self.once, self.twice, self.tied, self.unused = (nn.Linear(256, 256) for _ in range(4))

    def forward(self, inputs):
        inputs += self.first.bias[:4]
        hidden = self.once(self.first(inputs)).relu_()
        self.unused(hidden)
        hidden = self.twice(self.twice(hidden).tanh())
        return self.last(self.tied(hidden) + hidden @ self.tied.weight)


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_factored_linear_layers(options):
    inputs, labels = blobs(12, 0)
    assert_trains_as_torch_does(Awkward, (inputs.astype(np.float64), labels), options)


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["by hand", "autograd"])
def test_fasttext_with_repeated_words_and_empty_texts(wrap, options):
    tokens = rng().integers(6, size=(12, 5))
    tokens[[0, 3, 7, 8, 9, 10, 11]] = 0
    assert_trains_as_torch_does(
        lambda: wrap(fasttext((5,), 3)), (tokens, np.arange(12) % 3), options
    )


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


def test_mixed_precision_computes_in_16_bits_and_keeps_whole_weights():
    def trained(mixed):
        learner, seen = Learner(Task(mlp, blobs(60, 0)), CPU, rng(), mixed=mixed), set()
        learner.model[2].register_forward_hook(lambda _, __, outputs: seen.add(outputs.dtype))
        learner.fit(Plan(lr=0.1, batch_size=10, epochs=5), rng())
        learner.fit_head(learner.layout.head(1), Plan(lr=0.1, batch_size=10, epochs=1), rng())
        return learner.weights()["4.weight"], seen

    (mixed, kinds), (whole, _) = trained(True), trained(False)
    assert torch.bfloat16 in kinds
    assert mixed.dtype == np.float32
    assert 0 < np.abs(mixed - whole).max() < 0.01
