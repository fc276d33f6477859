"""Plain SGD on a perceptron, with all the steps of an epoch in one loop."""

import numpy as np
import torch
from numpy.random import Generator

from task.common import Tensor
from task.config.plan import Fit, Plan
from task.training.fast.kernels.linear import add_sparse_product, dot_products, softmax_loss
from task.training.fast.kernels.simd import compiled, empty
from task.training.fast.manual_backward import PerceptronGradients


def fit_perceptron(
    model: PerceptronGradients, plan: Plan, samples: list[torch.Tensor], rng: Generator
) -> Fit:
    """Train as `train` would with `Sgd`.

    The plan must give at least one step, and have no momentum and no proximal term.
    """
    labels, inputs = samples[0].contiguous().numpy(), samples[1].contiguous().numpy()
    inputs = inputs.reshape(len(labels), -1)
    weights = tuple(weight.numpy() for weight in model.weights)
    biases = tuple(bias.numpy() for bias in model.biases)
    relus = np.array([layer.has_relu for layer in model.layers])
    steps, bounds = plan.total_steps(len(labels)) or 0, np.array(plan.batch_bounds(len(labels)))
    # A last, partial epoch overwrites only its own batches, which leaves an epoch's worth of hits.
    bounds, hits = bounds[:steps], np.zeros(len(bounds), np.int64)
    rate, kept = float(plan.lr), 1.0 - plan.lr * plan.weight_decay
    scratch = empty(min(plan.batch_size + 1, len(labels)), inputs.shape[1])
    orders, loss = plan.orders(len(labels), rng), 0.0
    for done in range(0, steps, len(bounds)):
        order, left = next(orders), bounds[: steps - done]
        loss += _sgd_epoch(
            inputs, labels, order, left, weights, biases, relus, rate, kept, scratch, hits
        )
    return Fit(steps, loss / plan.total_samples(len(labels)), int(hits.sum()) / int(bounds[-1, 1]))


@compiled
def _sgd_epoch(
    inputs: Tensor,
    labels: Tensor,
    order: Tensor,
    bounds: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Tensor, ...],
    relus: Tensor,
    rate: float,
    kept: float,
    scratch: Tensor,
    hits: Tensor,
) -> float:
    """Take a step for each of the `bounds`, count its `hits`, and return the samples' total loss.

    A step sets each parameter to `kept` times itself, minus `rate` times its gradient.
    `scratch` has room for a batch's inputs, and is aligned, unlike Numba's own arrays.
    """
    total = 0.0
    for step in range(len(bounds)):
        rows = order[bounds[step, 0] : bounds[step, 1]]
        count, own_labels = len(rows), labels[rows]
        values = [scratch[:count]]
        for n in range(count):
            for i in range(inputs.shape[1]):
                scratch[n, i] = inputs[rows[n], i]
        for layer in range(len(weights)):
            outputs = np.empty((count, len(biases[layer])), np.float32)
            dot_products(values[layer], weights[layer], biases[layer], outputs)
            if relus[layer]:
                _clear_where_inactive(outputs, outputs)
            values.append(outputs)

        incoming = np.empty_like(values[-1])
        total += count * softmax_loss(values[-1], own_labels, incoming)
        hits[step] = 0
        for n in range(count):
            hits[step] += values[-1][n].argmax() == own_labels[n]

        for layer in range(len(weights) - 1, -1, -1):
            weight, bias = weights[layer], biases[layer]
            if relus[layer]:
                _clear_where_inactive(incoming, values[layer + 1])
            by_unit = np.ascontiguousarray(incoming.T)
            if layer:
                d_inputs = np.zeros_like(values[layer])
                add_sparse_product(d_inputs, incoming, weight, 1.0, 1.0)
                incoming = d_inputs
            add_sparse_product(weight, by_unit, values[layer], -rate, kept)
            for unit in range(len(bias)):
                gradient = 0.0
                for n in range(count):
                    gradient += by_unit[unit, n]
                bias[unit] = kept * bias[unit] - rate * gradient
    return total


@compiled
def _clear_where_inactive(values: Tensor, outputs: Tensor) -> None:
    """Zero `values` where `outputs` <= 0. That is both a ReLU and its backward pass."""
    for n in range(len(values)):
        for unit in range(values.shape[1]):
            values[n, unit] = 0 if outputs[n, unit] <= 0 else values[n, unit]
