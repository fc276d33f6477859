"""A convolution of any size, ReLU and 2x2 max-pooling, as one operation.

Maps of features are (image, y, x, channel), and a weight is (filter, y, x, channel). A winner is
the corner of its square that a pooled output came from, from 0 to 3.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from task.common import Tensor
from task.training.fast import pooled_kernels
from task.training.fast.blocks import LANES, PAIR, WIDEST, cleared, empty

Pair = tuple[int, int]


class PooledConvolution(torch.autograd.Function):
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
        context.windows = windows = find_windows(_last(maps).shape, rows, columns, stride, padding)
        context.maps = windows.padded(_last(maps))
        lanes = min(WIDEST, 1 << (max(filters, 8) - 1).bit_length())
        width = filters + -filters % lanes
        taps, offsets = cleared(rows, columns, channels, width), cleared(width)
        pooled_kernels.turn(weight.detach().contiguous().numpy(), taps)
        offsets[:filters] = 0 if bias is None else bias.detach().numpy()
        pooled, floor = empty(2, *windows.starts.shape, width), 0.0 if has_relu else -np.inf
        loop = pooled_kernels.forward(rows, columns * channels, lanes)
        loop(context.maps, taps, offsets, windows.starts.ravel(), windows.square, floor, pooled)
        context.winners = pooled[1]
        return _first(pooled[0, ..., :filters]).clone(memory_format=order)

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        maps, weight = context.saved_tensors  # Torch checks that neither was changed in place.
        windows, needs = context.windows, context.needs_input_grad
        values = np.ascontiguousarray(_last(incoming))
        gradients: list[torch.Tensor | None] = [None] * len(needs)
        if needs[0]:
            # With the maps' own strides, which a backward pass of the user's may rely on.
            d_maps = _first(windows.d_maps(values, context.winners, _last(weight)))
            gradients[0] = torch.empty_like(maps).copy_(d_maps)
        if needs[1] or needs[2]:
            d_weight, d_bias = windows.d_weight(values, context.winners, context.maps)
            gradients[1] = torch.empty_like(weight).copy_(_first(d_weight))
            gradients[2] = torch.from_numpy(d_bias) if needs[2] else None
        return tuple(gradients)


class Windows:
    """Where in a batch of maps a convolution's windows lie, and the gradients through them."""

    def __init__(
        self,
        shape: tuple[int, ...],
        rows: int,
        columns: int,
        stride: Pair,
        padding: Pair,
        outputs: Pair | None = None,
    ) -> None:
        """`outputs` is the number of pooled outputs each way, if the maps have a margin."""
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
        self._loops = pooled_kernels.backward(rows, lanes)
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
        return _within(self._shape, self._inside, maps)

    def d_weight(self, incoming: Tensor, winners: Tensor, padded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the weight and the bias."""
        (rows, columns, channels), filters = self._kernel, incoming.shape[3]
        d_kernels, d_bias = cleared(filters, rows, self._strip), np.zeros(filters, np.float32)
        room = np.empty(self.starts[0].size, np.int64), np.empty(self.starts[0].size, np.float32)
        self._loops[0](*self._found(incoming, winners), padded, *room, d_kernels, d_bias)
        return d_kernels[..., : columns * channels].reshape(filters, *self._kernel), d_bias

    def d_maps(self, incoming: Tensor, winners: Tensor, weight: Tensor) -> Tensor:
        strips = weight.reshape(*weight.shape[:2], -1)
        kernels = _within((*weight.shape[:2], self._strip), np.s_[:, :, : strips.shape[2]], strips)
        d_maps, room = cleared(*self._shape), np.empty((5, len(weight) + 1), np.int64)
        self._loops[1](*self._found(incoming, winners), kernels, room, d_maps)
        return d_maps[self._inside]

    def _found(self, incoming: Tensor, winners: Tensor) -> tuple[Tensor, ...]:
        shape = len(incoming), self.starts[0].size
        flat = incoming.reshape(*shape, -1), winners.reshape(*shape, -1), self.starts.reshape(shape)
        return *flat, self._corners


find_windows = lru_cache(64)(Windows)


def _within(shape: tuple[int, ...], part: tuple[slice, ...], array: Tensor) -> Tensor:
    if array.shape == shape and array.flags.c_contiguous:
        return array
    larger = empty(*shape) if array.shape == shape else cleared(*shape)
    larger[part] = array
    return larger


def _last(maps: torch.Tensor) -> Tensor:
    return maps.detach().numpy().transpose(0, 2, 3, 1)


def _first(maps: Tensor) -> torch.Tensor:
    return torch.from_numpy(maps.transpose(0, 3, 1, 2))
