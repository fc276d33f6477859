"""A convolution of any size, an optional ReLU and 2x2 max-pooling, as one operation.

Pooling passes a gradient to one output in four, and ReLU stops much of what is left. A dense
backward pass multiplies those zeros all the same, and this one skips them.

A weight is (filter, y, x, channel). The four windows of a pooled output begin at its *start* plus
each of the four *corners*. The loops are compiled for each size of window, so that they unroll.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from task.common import Tensor
from task.training.fast.kernels.simd import (
    LANES,
    NO_WINNER,
    PAIR,
    WIDEST,
    add_products,
    cleared,
    compiled,
    compiled_for,
    empty,
    load,
    pool,
    store,
    zeros,
)

Pair = tuple[int, int]
_Loop = Callable[..., None]


class FusedConvPool(torch.autograd.Function):
    """The operation for autograd. Its outputs have the memory format `order`."""

    @staticmethod
    def forward(
        context: Any,
        maps: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: Pair,
        padding: Pair,
        has_relu: bool,
        order: torch.memory_format = torch.contiguous_format,
    ) -> torch.Tensor:
        context.save_for_backward(maps, weight)
        filters, channels, rows, columns = weight.shape
        context.windows = windows = find_windows(
            _channels_last(maps).shape, rows, columns, stride, padding
        )
        context.maps = windows.padded(_channels_last(maps))
        lanes = min(PAIR, 1 << (max(filters, 8) - 1).bit_length())
        width = filters + -filters % lanes
        taps, offsets = cleared(rows, columns, channels, width), cleared(width)
        _to_taps(weight.detach().contiguous().numpy(), taps)
        offsets[:filters] = 0 if bias is None else bias.detach().numpy()
        pooled, floor = empty(2, *windows.starts.shape, width), 0.0 if has_relu else -np.inf
        loop = _forward_loop(rows, columns * channels, lanes)
        loop(context.maps, taps, offsets, windows.starts.ravel(), windows.square, floor, pooled)
        context.winners = pooled[1]
        return _channels_first(pooled[0, ..., :filters]).clone(memory_format=order)

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        maps, weight = context.saved_tensors  # Torch checks that neither was changed in place.
        windows, needs = context.windows, context.needs_input_grad
        values = np.ascontiguousarray(_channels_last(incoming))
        gradients: list[torch.Tensor | None] = [None] * len(needs)
        if needs[0]:
            # With the maps' own strides, which a backward pass of the user's may rely on.
            d_maps = _channels_first(
                windows.d_maps(values, context.winners, _channels_last(weight))
            )
            gradients[0] = torch.empty_like(maps).copy_(d_maps)
        if needs[1] or needs[2]:
            d_weight, d_bias = windows.d_weight(values, context.winners, context.maps)
            gradients[1] = torch.empty_like(weight).copy_(_channels_first(d_weight))
            gradients[2] = torch.from_numpy(d_bias) if needs[2] else None
        return tuple(gradients)


class Windows:
    """Where a convolution's windows lie in a batch of feature maps, and the gradients through them.

    Args:
        shape: That of the maps.
        rows: The kernel's height.
        columns: The kernel's width.
        outputs: The number of pooled outputs down and across, if the maps have a margin.

    Attributes:
        starts: The flat offset of each pooled output's first window.
        square: The offsets of its four windows from there.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        rows: int,
        columns: int,
        stride: Pair,
        padding: Pair,
        outputs: Pair | None = None,
    ) -> None:
        count, height, width, channels = shape
        self._inside = np.s_[:, padding[0] : padding[0] + height, padding[1] : padding[1] + width]
        height, width = height + 2 * padding[0], width + 2 * padding[1]
        tops = ((height - rows) // stride[0] + 1) // 2
        lefts = ((width - columns) // stride[1] + 1) // 2
        tops, lefts = outputs or (tops, lefts)
        if min(tops, lefts) < 1:
            raise ValueError("the maps are too small")

        self._kernel, strip = (rows, columns, channels), columns * channels
        lanes = 8 if strip <= 8 else LANES
        lanes = PAIR if strip % PAIR == 0 and rows <= 5 else lanes
        self._weight_loop, self._maps_loop = _backward_loops(rows, lanes)
        # A window's row is read in whole vectors, which may run over its end.
        self._strip = strip + -strip % lanes
        self._shape = count, height, width - (strip - self._strip) // channels, channels

        pitch = self._shape[2] * channels
        down, across = stride[0] * pitch, stride[1] * channels
        image, top, left = np.indices((count, tops, lefts), np.int64)
        self.starts = image * height * pitch + 2 * top * down + 2 * left * across
        self.square = 0, across, down, down + across
        self._corners = np.array([*self.square, 0], np.int64)

    def padded(self, maps: Tensor) -> Tensor:
        """Return the maps with the zeros around them that the loops read."""
        return _embedded(self._shape, self._inside, maps)

    def d_weight(self, incoming: Tensor, winners: Tensor, padded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the weight and the bias."""
        (rows, columns, channels), filters = self._kernel, incoming.shape[3]
        d_kernels, d_bias = cleared(filters, rows, self._strip), np.zeros(filters, np.float32)
        scratch = np.empty(self.starts[0].size, np.int64), np.empty(self.starts[0].size, np.float32)
        self._weight_loop(
            *self._loop_arguments(incoming, winners), padded, *scratch, d_kernels, d_bias
        )
        return d_kernels[..., : columns * channels].reshape(filters, *self._kernel), d_bias

    def d_maps(self, incoming: Tensor, winners: Tensor, weight: Tensor) -> Tensor:
        """Return the gradient of the input maps."""
        strips = weight.reshape(*weight.shape[:2], -1)
        kernels = _embedded(
            (*weight.shape[:2], self._strip), np.s_[:, :, : strips.shape[2]], strips
        )
        d_maps, scratch = cleared(*self._shape), np.empty((5, len(weight) + 1), np.int64)
        self._maps_loop(*self._loop_arguments(incoming, winners), kernels, scratch, d_maps)
        return d_maps[self._inside]

    def _loop_arguments(self, incoming: Tensor, winners: Tensor) -> tuple[Tensor, ...]:
        shape = len(incoming), self.starts[0].size
        flat = incoming.reshape(*shape, -1), winners.reshape(*shape, -1), self.starts.reshape(shape)
        return *flat, self._corners


find_windows = lru_cache(64)(Windows)


def _embedded(shape: tuple[int, ...], part: tuple[slice, ...], array: Tensor) -> Tensor:
    """Return a contiguous array of `shape`, with `array` in `part` and zeros elsewhere."""
    if array.shape == shape and array.flags.c_contiguous:
        return array
    larger = empty(*shape) if array.shape == shape else cleared(*shape)
    larger[part] = array
    return larger


def _channels_last(maps: torch.Tensor) -> Tensor:
    return maps.detach().numpy().transpose(0, 2, 3, 1)


def _channels_first(maps: Tensor) -> torch.Tensor:
    return torch.from_numpy(maps.transpose(0, 3, 1, 2))


@compiled
def _to_taps(weight: Tensor, taps: Tensor) -> None:
    """Copy torch's (filter, channel, y, x) to (y, x, channel, filter)."""
    filters, channels, rows, columns = weight.shape
    for c in range(channels):
        for y in range(rows):
            for x in range(columns):
                for f in range(filters):
                    taps[y, x, c, f] = weight[f, c, y, x]


@cache
def _forward_loop(rows: int, strip: int, lanes: int) -> _Loop:
    """Return the forward loop for windows of `rows` rows, each of `strip` numbers."""
    in_pairs = lanes <= WIDEST  # Two outputs then fit in the registers, and share the weights.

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
            for n in range(0, len(starts), 1 + in_pairs):
                m = min(n + 1, len(starts) - 1)
                one = other = load(zeros(4, lanes), bias, f, 0)
                for y in range(rows):
                    for i in range(strip):
                        at, tap = y * pitch + i, (y * strip + i) * filters + f
                        one = add_products(one, maps, starts[n] + at, square, taps, tap, 0)
                        if in_pairs:
                            other = add_products(other, maps, starts[m] + at, square, taps, tap, 0)
                pool(one, pooled, n * filters + f, apart, floor)
                if in_pairs:
                    pool(other, pooled, m * filters + f, apart, floor)

    return convolve


@cache
def _backward_loops(rows: int, lanes: int) -> tuple[_Loop, _Loop]:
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
