"""Linear layers on a few samples, and SGD on a model's last layer alone.

With few samples, a large layer is bound by memory and not by arithmetic. So its forward pass
reads each weight once, and its backward pass skips the rows that ReLU has set to zero.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from task.common import Tensor
from task.training.fast.kernels.simd import (
    LANES,
    add_products,
    compiled,
    compiled_with_any_sum_order,
    store,
    zeros,
)
from task.training.fast.manual_backward import SMALL_BATCH
from task.training.optimizers import FactoredGradient, LocalOptimizer

_VECTORS = 8
_STRIP = _VECTORS * LANES
"""The columns that are summed at once."""


class SparseFactoredGradient(FactoredGradient):
    """A gradient whose left factor is mostly zero, after ReLU."""

    def add_to(self, tensor: torch.Tensor, factor: float, kept: float) -> None:
        left, right = np.ascontiguousarray(self.left.numpy()), self.right.numpy()
        add_sparse_product(tensor.numpy(), left, right, float(factor), float(kept))


class SparseLinear(torch.autograd.Function):
    """A linear layer of any model for autograd. Its caller finds the weight's gradient."""

    @staticmethod
    def can_take(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> bool:
        """Tell whether the loops suit this batch and layer, and stay within their arrays."""
        return (
            len(inputs) <= SMALL_BATCH
            and weight.shape == (*bias.shape, inputs.shape[1])
            and all(t.dtype == torch.float32 and t.is_contiguous() for t in (inputs, weight, bias))
        )

    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        context.save_for_backward(weight)
        outputs = layer_outputs(*(t.detach().numpy() for t in (inputs, weight, bias)))
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [weight] = context.saved_tensors
        d_inputs = inputs_gradient(incoming.contiguous().numpy(), weight.numpy())
        return torch.from_numpy(d_inputs), None, incoming.sum(0)


def layer_outputs(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `inputs @ weight.T + bias`."""
    outputs = np.empty((len(inputs), len(weight)), np.float32)
    dot_products(inputs, weight, bias, outputs)
    return outputs


def inputs_gradient(incoming: Tensor, weight: Tensor) -> Tensor:
    """Return `incoming @ weight`."""
    d_inputs = np.zeros((len(incoming), weight.shape[1]), np.float32)
    add_sparse_product(d_inputs, incoming, weight, 1.0, 1.0)
    return d_inputs


def last_layer_pass(
    hidden: Tensor, labels: Tensor, weight: Tensor, bias: Tensor
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor], Tensor]:
    """Return the logits, their mean cross-entropy, its gradients, and that of `hidden`."""
    logits, d_logits = np.empty((2, len(hidden), len(weight)), np.float32)
    d_layer = np.empty_like(weight), np.empty_like(bias)
    rows = np.arange(len(hidden))
    loss = np.array(_classify(hidden, rows, labels, weight, bias, logits, d_logits, *d_layer), "f4")
    gradients = list(map(torch.from_numpy, d_layer))
    d_hidden = inputs_gradient(d_logits, weight)
    return torch.from_numpy(logits), torch.from_numpy(loss), gradients, d_hidden


@compiled_with_any_sum_order
def dot_products(inputs: Tensor, weight: Tensor, bias: Tensor, outputs: Tensor) -> None:
    """Set `outputs` to `inputs @ weight.T + bias`."""
    # Four rows and two samples share their loads. At an end, the last one is taken again.
    last = len(weight) - 1
    for a in range(0, len(weight), 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        for n in range(0, len(inputs), 2):
            m = min(n + 1, len(inputs) - 1)
            na, nb, nc, nd = bias[a], bias[b], bias[c], bias[d]
            ma, mb, mc, md = na, nb, nc, nd
            for i in range(weight.shape[1]):
                x, y = inputs[n, i], inputs[m, i]
                na, ma = na + weight[a, i] * x, ma + weight[a, i] * y
                nb, mb = nb + weight[b, i] * x, mb + weight[b, i] * y
                nc, mc = nc + weight[c, i] * x, mc + weight[c, i] * y
                nd, md = nd + weight[d, i] * x, md + weight[d, i] * y
            outputs[n, a], outputs[n, b], outputs[n, c], outputs[n, d] = na, nb, nc, nd
            outputs[m, a], outputs[m, b], outputs[m, c], outputs[m, d] = ma, mb, mc, md


@compiled
def add_sparse_product(
    out: Tensor, left: Tensor, right: Tensor, factor: float, kept: float
) -> None:
    """Set `out` to `kept * out + factor * left @ right`, skipping the zeros in `left`."""
    width, scale = out.shape[1], np.full(1, kept, np.float32)
    in_strips, in_vectors = width - width % _STRIP, width - width % LANES
    starts, values = np.empty(len(right), np.int64), np.empty(len(right), np.float32)
    for row in range(len(out)):
        used = 0
        for n in range(len(right)):
            starts[used], values[used] = n * width, factor * left[row, n]
            used += left[row, n] != 0
        if not used and kept == 1:
            continue
        at = row * width
        for i in range(0, in_strips, _STRIP):
            sums = add_products(zeros(_VECTORS, LANES), scale, 0, 0, out, at + i, LANES)
            for n in range(used):
                sums = add_products(sums, values, n, 0, right, starts[n] + i, LANES)
            store(sums, out, at + i, LANES)
        for i in range(in_strips, in_vectors, LANES):
            vector = add_products(zeros(1, LANES), scale, 0, 0, out, at + i, 0)
            for n in range(used):
                vector = add_products(vector, values, n, 0, right, starts[n] + i, 0)
            store(vector, out, at + i, 0)
        for i in range(in_vectors, width):
            entry = scale[0] * out[row, i]
            for n in range(used):
                entry += values[n] * right.reshape(-1)[starts[n] + i]
            out[row, i] = entry


@compiled_with_any_sum_order
def softmax_loss(logits: Tensor, labels: Tensor, d_logits: Tensor) -> float:
    """Return the mean cross-entropy of the first `len(labels)` rows, and write its gradient."""
    classes, count, loss = logits.shape[1], len(labels), 0.0
    for n in range(count):
        if labels[n] >= classes:
            raise IndexError("a label is out of range")
        top, total = -math.inf, 0.0
        for j in range(classes):
            top = max(top, logits[n, j])
        for j in range(classes):
            total += math.exp(logits[n, j] - top)
        for j in range(classes):
            d_logits[n, j] = (math.exp(logits[n, j] - top) / total - (j == labels[n])) / count
        loss += (math.log(total) + top - logits[n, labels[n]]) / count
    return loss


@compiled_with_any_sum_order
def _classify(
    hidden: Tensor,
    rows: Tensor,
    labels: Tensor,
    weight: Tensor,
    bias: Tensor,
    logits: Tensor,
    d_logits: Tensor,
    d_weight: Tensor,
    d_bias: Tensor,
) -> float:
    """Return the mean cross-entropy of some `rows`, and write their logits and its gradients."""
    (classes, width), count = weight.shape, len(rows)
    for n in range(count):
        row = rows[n]
        for j in range(classes):
            logit = np.float32(0)
            for i in range(width):
                logit += weight[j, i] * hidden[row, i]
            logits[n, j] = logit + bias[j]
    loss = softmax_loss(logits, labels, d_logits)
    for j in range(classes):
        d_bias[j] = 0
        for i in range(width):
            d_weight[j, i] = 0
        for n in range(count):
            row, share = rows[n], d_logits[n, j]
            d_bias[j] += share
            for i in range(width):
                d_weight[j, i] += share * hidden[row, i]
    return loss


def fit_last_layer(
    sgd: LocalOptimizer, labels: torch.Tensor, features: torch.Tensor, rng: Generator
) -> None:
    """Fit the last layer to `features` as `train` would, in one compiled loop for each epoch.

    The plan of `sgd` must give a number of epochs or steps, and not of seconds.
    """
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
        _sgd_epoch(*samples, bounds[:steps], w, b, logits, d_logits, d_w, d_b, state, factors)
        steps -= len(bounds)
    weight[:], bias[:] = w, b


@compiled
def _sgd_epoch(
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
        _classify(features, order[start:end], labels[start:end], w, b, logits, d_logits, d_w, d_b)
        for i in range(len(y)):
            change = gradient[i] + decay * y[i] + mu * (y[i] - anchor[i])
            velocity[i] = momentum * velocity[i] + change
            y[i] -= rate * velocity[i]
