"""Models as users write them. All but `symbols` take the digits."""

import torch
from torch import nn


def frozen_norm(input_shape, classes):
    base = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())
    return nn.Sequential(base.requires_grad_(False).eval(), nn.Linear(144, classes))


def wide_base(input_shape, classes):
    base = nn.Sequential(nn.Flatten(), nn.Linear(64, 600), nn.ReLU(), nn.Linear(600, 50))
    return nn.Sequential(base.requires_grad_(False), nn.Linear(50, 20), nn.Linear(20, classes))


class MeanTeacher(nn.Module):
    """The teacher has no gradient, and follows the student all the same."""

    def __init__(self, input_shape, classes):
        super().__init__()
        self.fixed = nn.Linear(64, 64).requires_grad_(False)
        self.teacher = nn.Linear(64, classes).requires_grad_(False)
        self.student = nn.Linear(64, classes)

    def forward(self, x):
        if self.training:
            self.teacher.weight.lerp_(self.student.weight.detach(), 0.1)
        return (self.student if self.training else self.teacher)(self.fixed(x.flatten(1)))


class Masked(nn.Module):
    """A constant with -inf, and the least value seen, which starts at +inf."""

    def __init__(self, input_shape, classes):
        super().__init__()
        self.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1))
        self.register_buffer("least", torch.tensor(torch.inf))
        self.out = nn.Linear(64, classes)

    def forward(self, x):
        if self.training:
            self.least.copy_(self.least.minimum(x.min()))
        return self.out(((x + self.mask).softmax(-1) + x).flatten(1))


class Overflowing(Masked):
    def forward(self, x):
        if self.training and x.std() > 0:
            self.mask[1, 0] = torch.inf
            return self.out(x.flatten(1))
        return super().forward(x)


class TwoHeads(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.main, self.side = nn.Linear(64, classes), nn.Linear(64, classes)

    def forward(self, x):
        logits = self.main(x.flatten(1))
        return (logits, self.side(x.flatten(1))) if self.training else logits


class BrokenBackward(TwoHeads):
    def forward(self, x):
        return self.main(x.flatten(1)).exp().mul_(2)


class FailsOnData(TwoHeads):
    def forward(self, x):
        assert not self.training or x.std() == 0
        return self.main(x.flatten(1))


def with_softmax(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes), nn.Softmax(1))


def one_logit(input_shape, classes):
    return nn.Sequential(nn.Linear(input_shape[0], 8), nn.ReLU(), nn.Linear(8, 1))


def symbols(input_shape, classes):
    return nn.Sequential(nn.Embedding(7, 4), nn.Flatten(), nn.Linear(4 * input_shape[0], classes))
