"""The two linear layers. With a small batch, the large one waits for memory and not for sums."""

import math

import numpy as np

from task.common import Tensor
from task.training.fast.blocks import LANES, add_products, load, store, zeros
from task.training.fast.compiling import compiled, summing

_STRIP = 4 * LANES


@compiled
def large_forward(weight: Tensor, columns: Tensor, outputs: Tensor) -> None:
    """Write `weight @ columns`, whose width is a multiple of LANES."""
    depth, width = columns.shape
    for row in range(0, len(weight), 8):
        for n in range(0, width, LANES):
            sums = zeros(8, LANES)
            for i in range(depth):
                sums = add_products(sums, weight, row * depth + i, depth, columns, i * width + n, 0)
            store(sums, outputs, row * width + n, width)


@compiled
def add_sparse_product(
    out: Tensor, left: Tensor, right: Tensor, factor: float, starts: Tensor, values: Tensor
) -> None:
    """Add `factor * left @ right`, without the zeros in `left`. The last two are room for a row."""
    width = out.shape[1]
    for row in range(len(out)):
        used = 0
        for n in range(len(right)):
            starts[used], values[used] = n * width, factor * left[row, n]
            used += left[row, n] != 0
        if used:
            for i in range(0, width, _STRIP):
                sums = load(zeros(4, LANES), out, row * width + i, LANES)
                for n in range(used):
                    sums = add_products(sums, values, n, 0, right, starts[n] + i, LANES)
                store(sums, out, row * width + i, LANES)


@compiled
def large_backward(weight: Tensor, incoming: Tensor, d_inputs: Tensor) -> None:
    """Add `incoming @ weight`. The rows that the forward pass read last are still in the cache."""
    rows, width = weight.shape
    for row in range(rows - 1, -1, -1):
        for n in range(len(incoming)):
            if incoming[n, row] != 0:
                for i in range(0, width, _STRIP):
                    sums = load(zeros(4, LANES), d_inputs, n * width + i, LANES)
                    sums = add_products(
                        sums, incoming, n * rows + row, 0, weight, row * width + i, LANES
                    )
                    store(sums, d_inputs, n * width + i, LANES)


@summing
def classify(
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
    """Write the logits of some rows and the gradients of their mean cross-entropy. Return that."""
    (classes, width), count, loss = weight.shape, len(rows), 0.0
    for n in range(count):
        if labels[n] >= classes:
            raise IndexError("a label is out of range")
        row, top, total = rows[n], -math.inf, 0.0
        for j in range(classes):
            logit = np.float32(0)
            for i in range(width):
                logit += weight[j, i] * hidden[row, i]
            logits[n, j] = logit + bias[j]
            top = max(top, logits[n, j])
        for j in range(classes):
            total += math.exp(logits[n, j] - top)
        for j in range(classes):
            d_logits[n, j] = (math.exp(logits[n, j] - top) / total - (j == labels[n])) / count
        loss += (math.log(total) + top - logits[n, labels[n]]) / count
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
