"""Batches, augmentation, precision and scores in plain local training."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from task.common.errors import DataError
from task.config.plan import Plan
from task.models.builtin import resnet18
from task.objectives.losses import top1_correct
from task.task import Task
from task.training.batches import crop_and_flip
from task.training.devices import CPU
from task.training.learner import Learner
from tests.support.toys import batch_norm_mlp, blobs, mlp


def rng():
    return np.random.default_rng(0)


@given(samples=st.integers(1, 100), size=st.integers(2, 40))
def test_batches_use_every_sample_and_none_is_alone(samples, size):
    bounds = Plan(lr=1, batch_size=size).batch_bounds(samples)
    assert [i for start, end in bounds for i in range(start, end)] == list(range(samples))
    assert all(min(2, samples) <= end - start <= size + 1 for start, end in bounds)
    assert len(Plan(lr=1, batch_size=size, drop_last=True).batch_bounds(samples)) == samples // size


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("norm", "samples", "sizes"),
    [
        (nn.BatchNorm1d(1), 22, [10, 10, 10]),
        (nn.BatchNorm1d(1), 21, [10, 11]),
        (nn.BatchNorm1d(1), 7, [7]),
        (nn.BatchNorm1d(1).requires_grad_(False).eval(), 22, [10, 10, 2]),
        (nn.Identity(), 22, [10, 10, 2]),
    ],
)
def test_only_batch_norm_gets_its_last_batch_filled_up(norm, samples, sizes, is_stream):
    data = torch.arange(float(samples))[:, None], torch.arange(samples) % 3
    train = torch.utils.data.TensorDataset(*data) if is_stream else tuple(t.numpy() for t in data)
    learner = Learner(Task(lambda: nn.Sequential(norm, nn.Linear(1, 3)), train), CPU, rng())
    batches, plan = [], Plan(lr=0.1, batch_size=10, epochs=2)
    learner.model.register_forward_pre_hook(lambda _, x: batches.append(x[0].flatten().tolist()))
    assert learner.fit(plan, rng()).steps == plan.total_steps(samples)
    assert [len(set(batch)) for batch in batches] == sizes * 2
    assert {row for batch in batches[: len(sizes)] for row in batch} == set(range(samples))


@pytest.mark.parametrize("samples", [2, 3, 12, 13])
def test_a_few_samples_do_not_blow_up_resnet(samples):
    data = rng().normal(size=(samples, 1, 8, 8)).astype(np.float32), np.arange(samples) % 3
    learner = Learner(Task(lambda: resnet18((1, 8, 8), 3), data), CPU, rng())
    before = learner.weights(["conv1.weight"])["conv1.weight"]
    learner.fit(Plan(lr=0.01, batch_size=10, epochs=1), rng())
    change = learner.weights(["conv1.weight"])["conv1.weight"] - before
    assert np.linalg.norm(change) < 2 * np.linalg.norm(before)


def test_training_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    learner = Learner(Task(batch_norm_mlp, blobs(20, 0)), CPU, rng())
    learner.fit(Plan(lr=0.1, batch_size=5, epochs=1), rng())
    assert torch.equal(before, torch.get_rng_state())


def test_a_task_checks_its_samples():
    with pytest.raises(DataError, match="3 inputs but 2 targets"):
        Task(mlp, (np.zeros((3, 4)), np.zeros(2)))


def test_crop_and_flip_gives_shifted_and_mirrored_copies():
    image = torch.arange(2 * 8 * 8.0).reshape(2, 8, 8)
    padded = nn.functional.pad(image, [1] * 4, value=-1)
    crops = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    expected = {tuple(c.flatten().tolist()) for crop in crops for c in (crop, crop.flip(2))}
    torch.manual_seed(0)
    assert {
        tuple(c.flatten().tolist()) for c in crop_and_flip(image.expand(400, 2, 8, 8))
    } == expected


@pytest.mark.parametrize("reshape", [lambda y: y[:, None], lambda y: np.eye(3)[y]])
@pytest.mark.parametrize("count", [3, 20])
def test_labels_in_a_column_or_one_hot_score_as_plain_ones_do(reshape, count):
    def course(inputs, labels):
        learner = Learner(Task(mlp, (inputs, labels), (inputs, labels)), CPU, rng())
        fit, score = learner.fit(Plan(lr=0.5, batch_size=5, epochs=2), rng()), learner.score(rng())
        return fit.accuracy, fit.loss, score.accuracy, score.loss

    inputs, labels = blobs(count, 0)
    assert course(inputs, reshape(labels)) == pytest.approx(course(inputs, labels), 1e-5)


def test_a_label_for_each_pixel_scores_as_the_share_that_is_right():
    outputs = torch.tensor([[[1.0, 1, 1, 0], [0, 0, 0, 1]]])
    for labels in (torch.zeros(1, 4), torch.zeros(1, 1, 4)):
        assert top1_correct(outputs, labels).tolist() == [0.75]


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


def test_a_frozen_base_normalises_by_the_batch_and_takes_a_lone_sample_too():
    def build():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))

    inputs = 1000 * rng().normal(size=(9, 4)).astype(np.float32)
    learner = Learner(Task(build, (inputs, np.arange(9) % 3)), CPU, rng())
    with learner.frozen_base(learner.layout.head(1), rng()) as head:
        [lone], *_ = head.on_rows(np.array([8]))
        first, again = (head.on_rows(np.arange(8))[0] for _ in range(2))
    assert first.abs().max() < 5 < lone.abs().max()
    assert torch.equal(first, again)
