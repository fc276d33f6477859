"""What counts as one layer, and the mode that a recurrent layer is in."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from strategies.algorithms.fedala import learn_blend
from strategies.parts.logit_adjustment import log_prior
from task.config.plan import FineTuning, Plan
from task.models.freeze_and_lora import apply_fine_tuning
from task.task import Task
from task.training.devices import CPU
from task.training.layout import Layout, with_format_1_rules
from task.training.learner import Learner

PLAN = Plan(lr=0.1, batch_size=6, epochs=1)


def rng():
    return np.random.default_rng(0)


def normed(norm=weight_norm):
    return nn.Sequential(spectral_norm(nn.Linear(4, 5)), nn.Tanh(), norm(nn.Linear(5, 3)))


def task_of(model, inputs=None):
    inputs = rng().normal(size=(12, 4)) if inputs is None else inputs
    return Task(model, (inputs, np.arange(12) % 3))


@pytest.mark.parametrize("norm", [weight_norm, spectral_norm])
def test_a_parametrized_head_is_the_whole_module(norm):
    learner = Learner(task_of(lambda: normed(norm)), CPU, rng())
    layout, before = learner.layout, learner.weights()
    whole = {f"2.{name}" for name, _ in learner.model[2].named_parameters()}
    assert layout.layers == ["0", "2"]
    assert set(layout.head(1)) == whole
    assert {layout.layer_of(name) for name in layout.buffers} <= {"0", "2"}
    assert list(log_prior(learner)) == ["2.bias"]

    learner.fit_head(layout.head(1), PLAN, rng())
    after = learner.weights(layout.positions)
    assert {name for name in after if not np.array_equal(after[name], before[name])} == whole
    frozen = apply_fine_tuning(normed(norm), FineTuning(freeze=("base",)))
    assert {name for name, p in frozen.named_parameters() if p.requires_grad} == whole


def test_a_layer_and_its_adapters_are_one():
    model = apply_fine_tuning(
        nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)), FineTuning(lora_rank=2)
    )
    assert Layout.of(model).layers == ["0", "1"]


def test_a_run_of_format_1_keeps_a_head_without_the_bias():
    head = Layout.of(with_format_1_rules(task_of(normed)).model()).head(1)
    assert head == [f"2.parametrizations.weight.original{i}" for i in (0, 1)]


class Recurrent(nn.Module):
    """As under cuDNN, its recurrent layer gives no gradient in eval mode."""

    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.rnn = kind(4, 4, num_layers=2, dropout=0.5, batch_first=True)
        self.fc = nn.Linear(4, 3)
        self.dropouts = set()

    def forward(self, ids):
        states = self.rnn(self.embedding(ids))[0]
        assert self.rnn.training or not states.requires_grad
        self.dropouts.add(self.rnn.dropout if self.rnn.training else 0)
        return self.fc(states[:, -1])


def blend_top(learner):
    own = learner.weights(learner.layout.head(2))
    ones = {name: np.ones_like(tensor) for name, tensor in own.items()}
    learn_blend(learner, own, ones, [np.arange(6)], 1.0, lambda _: True, rng())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_passes_gradients_in_training_mode_without_dropout(kind):
    task = task_of(lambda: Recurrent(kind), rng().integers(7, size=(12, 5)))
    frozen = replace(
        task, model=lambda: apply_fine_tuning(Recurrent(kind), FineTuning(freeze=("rnn",)))
    )
    for own, work in ((frozen, lambda learner: learner.fit(PLAN, rng())), (task, blend_top)):
        learner = Learner(own, CPU, rng(), fast=False)
        work(learner)
        assert learner.model.dropouts == {0}
    learner.fit(PLAN, rng())
    assert learner.model.dropouts == {0, 0.5}
