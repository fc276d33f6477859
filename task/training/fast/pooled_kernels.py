"""The loops of `pooled`, compiled for each size of window so that they can be unrolled.

Pooling passes a gradient to one output in four, and ReLU stops much of what is left, but a dense
backward pass multiplies the zeros all the same. A pooled output's four windows begin at its start
plus each of the corners. `d_x` is the loss's gradient with respect to x.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from task.common import Tensor
from task.training.fast.blocks import NO_WINNER, add_products, load, pool, store, zeros
from task.training.fast.compiling import compiled, compiled_for

Loop = Callable[..., None]


@compiled
def turn(weight: Tensor, taps: Tensor) -> None:
    """Copy torch's (filter, channel, y, x) to (y, x, channel, filter)."""
    filters, channels, rows, columns = weight.shape
    for c in range(channels):
        for y in range(rows):
            for x in range(columns):
                for f in range(filters):
                    taps[y, x, c, f] = weight[f, c, y, x]


@cache
def forward(rows: int, strip: int, lanes: int) -> Loop:
    @compiled_for(rows, strip, lanes)
    def convolve(
        maps: Tensor,
        taps: Tensor,
        bias: Tensor,
        starts: Tensor,
        square: tuple[int, ...],
        floor: float,
        pooled: Tensor,
    ) -> None:
        pitch, filters, apart = maps.shape[2] * maps.shape[3], len(bias), pooled.size // 2
        for f in range(0, filters, lanes):
            for n in range(0, len(starts), 2):  # Two outputs share each load of the weights.
                m = min(n + 1, len(starts) - 1)
                one = other = load(zeros(4, lanes), bias, f, 0)
                for y in range(rows):
                    for i in range(strip):
                        at, tap = y * pitch + i, (y * strip + i) * filters + f
                        one = add_products(one, maps, starts[n] + at, square, taps, tap, 0)
                        other = add_products(other, maps, starts[m] + at, square, taps, tap, 0)
                pool(one, pooled, n * filters + f, apart, floor)
                pool(other, pooled, m * filters + f, apart, floor)

    return convolve


@cache
def backward(rows: int, lanes: int) -> tuple[Loop, Loop]:
    """Return the loops that add to the weight's gradient, and to that of the maps."""

    @compiled_for(rows, lanes)
    def for_weight(
        incoming: Tensor,
        winners: Tensor,
        starts: Tensor,
        corners: Tensor,
        maps: Tensor,
        places: Tensor,
        values: Tensor,
        d_kernels: Tensor,
        d_bias: Tensor,
    ) -> None:
        count, outputs, filters = incoming.shape
        pitch, strip = maps.shape[2] * maps.shape[3], d_kernels.shape[2]
        for image in range(count):
            for f in range(filters):
                used = 0
                for n in range(outputs):
                    # Each is written, but only a winner is kept: a branch would be mispredicted.
                    corner, value = np.uint32(winners[image, n, f]), incoming[image, n, f]
                    places[np.uint64(used)] = starts[image, n] + corners[corner]
                    values[np.uint64(used)] = value
                    used += (corner != NO_WINNER) & (value != 0)
                total = np.float32(0)
                for n in range(used):
                    total += values[n]
                d_bias[f] += total
                for i in range(0, strip if used else 0, lanes):
                    sums = load(zeros(rows, lanes), d_kernels, f * rows * strip + i, strip)
                    for n in range(used):
                        sums = add_products(sums, values, n, 0, maps, places[n] + i, pitch)
                    store(sums, d_kernels, f * rows * strip + i, strip)

    @compiled_for(rows, lanes)
    def for_maps(
        incoming: Tensor,
        winners: Tensor,
        starts: Tensor,
        corners: Tensor,
        kernels: Tensor,
        chosen: Tensor,
        d_maps: Tensor,
    ) -> None:
        count, outputs, filters = incoming.shape
        pitch, strip = d_maps.shape[2] * d_maps.shape[3], kernels.shape[2]
        for image in range(count):
            for n in range(outputs):
                # Each corner's row lists the filters that chose it, and ends with their number.
                for corner in range(NO_WINNER + 1):
                    chosen[corner, filters] = 0
                for f in range(filters):
                    won = np.uint32(winners[image, n, f])
                    chosen[won, np.uint64(chosen[won, filters])] = f
                    chosen[won, filters] += incoming[image, n, f] != 0
                first = (image * outputs + n) * filters
                for corner in range(4):
                    to, used = starts[image, n] + corners[corner], chosen[corner, filters]
                    for i in range(0, strip if used else 0, lanes):
                        sums = load(zeros(rows, lanes), d_maps, to + i, pitch)
                        for k in range(used):
                            f = chosen[corner, k]
                            at = f * rows * strip + i
                            sums = add_products(sums, incoming, first + f, 0, kernels, at, strip)
                        store(sums, d_maps, to + i, pitch)

    return for_weight, for_maps
