"""Fits the CNN's last layer to its features with SGD, in one compiled loop for each epoch."""

import numpy as np
import torch
from numpy.random import Generator

from task.common import Tensor
from task.training.fast.cnn.linear import classify
from task.training.fast.compiling import compiled
from task.training.optimizers import LocalOptimizer


def fit_last_layer(
    sgd: LocalOptimizer, labels: torch.Tensor, features: torch.Tensor, rng: Generator
) -> None:
    """Do what `train` does with `sgd`, whose plan must not go by the clock."""
    plan, count = sgd.plan, len(labels)
    weight, bias = (parameter.numpy() for parameter in sgd.parameters.values())
    # The weights, their gradient, their velocity and their anchor, each with the bias at its end.
    state = np.zeros((4, weight.size + bias.size), np.float32)
    state[0] = state[3] = np.append(weight, bias)
    (w, d_w), (b, d_b) = (
        state[:2, : weight.size].reshape(2, *weight.shape),
        state[:2, weight.size :],
    )
    factors = np.array([plan.lr, plan.weight_decay, plan.prox_mu, plan.momentum], np.float32)
    bounds, steps = np.array(plan.batch_bounds(count)), plan.total_steps(count) or 0
    logits, d_logits = np.empty((2, min(plan.batch_size + 1, count), len(bias)), np.float32)
    orders = plan.orders(count, rng)
    while steps > 0:
        order = next(orders)
        samples = features.numpy(), order, labels.numpy()[order]
        _epoch(*samples, bounds[:steps], w, b, logits, d_logits, d_w, d_b, state, factors)
        steps -= len(bounds)
    weight[:], bias[:] = w, b


@compiled
def _epoch(
    features: Tensor,
    order: Tensor,
    labels: Tensor,
    bounds: Tensor,
    w: Tensor,
    b: Tensor,
    logits: Tensor,
    d_logits: Tensor,
    d_w: Tensor,
    d_b: Tensor,
    state: Tensor,
    factors: Tensor,
) -> None:
    rate, decay, mu, momentum = factors[0], factors[1], factors[2], factors[3]
    y, gradient, velocity, anchor = state[0], state[1], state[2], state[3]
    for step in range(len(bounds)):
        start, end = bounds[step, 0], bounds[step, 1]
        classify(features, order[start:end], labels[start:end], w, b, logits, d_logits, d_w, d_b)
        for i in range(len(y)):
            change = gradient[i] + decay * y[i] + mu * (y[i] - anchor[i])
            velocity[i] = momentum * velocity[i] + change
            y[i] -= rate * velocity[i]
