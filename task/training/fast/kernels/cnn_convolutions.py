"""The built-in CNN's two 5x5 convolutions, each together with its max-pooling and ReLU.

The first is computed directly. The second's forward pass is Winograd's F(4x4, 5x5) (Lavin and Gray,
CVPR 2016): a tile d of 8x8 inputs and a kernel g give the 4x4 outputs A [(G g G') * (B d B')] A',
which takes 64 products for each pair of channels in place of 400. Both backward passes are the
general one of `conv_pool`.
"""

from typing import Any

import numpy as np

from task.common import Tensor
from task.training.fast.kernels.simd import (
    PAIR,
    WIDEST,
    add_products,
    compiled,
    empty,
    inlined,
    load,
    pool,
    store,
    zeros,
)

SIDE, FIRST, SECOND = 5, 32, 64
"""The side of a kernel, and the filters of the two convolutions."""
_TILE, _PLACES = 8, 64
"""A tile's side and area."""
_GROUP, _ROWS = 18, 6
"""How many tiles are transformed at once, and how many of those fit in the registers."""
_INPUTS, _PRODUCTS = _GROUP * FIRST + 16, _PLACES * SECOND + 16
"""The pitches of the scratch space. The extra cache line keeps its rows out of one cache set."""


@compiled
def first_forward(
    pictures: Tensor, taps: Tensor, bias: Tensor, tops: int, lefts: int, pooled: Tensor
) -> None:
    """Write `tops` by `lefts` pooled outputs of the first convolution for each image.

    `taps` is the weight as (channel, y, x, filter).
    """
    count, channels, height, width = pictures.shape
    _, _, rows, columns, _ = pooled.shape
    square = (0, 1, width, width + 1)
    for image in range(count):
        for top in range(tops):
            for left in range(lefts):
                for f in range(0, FIRST, PAIR):
                    sums = load(zeros(4, PAIR), bias, f, 0)
                    for channel in range(channels):
                        at = ((image * channels + channel) * height + 2 * top) * width + 2 * left
                        for y in range(SIDE):
                            for x in range(SIDE):
                                pixel, tap = at + y * width + x, (channel * SIDE + y) * SIDE + x
                                sums = add_products(
                                    sums, pictures, pixel, square, taps, tap * FIRST + f, 0
                                )
                    to = ((image * rows + top) * columns + left) * FIRST + f
                    pool(sums, pooled, to, pooled.size // 2, 0.0)


def _values_at_points(terms: int) -> Tensor:
    """Map a polynomial's coefficients to its values at seven points and at infinity."""
    finite = np.vander([0, 1, -1, 2, -2, 0.5, -0.5], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


def _matrices() -> list[Tensor]:
    """Return Winograd's A, B and G."""
    b = np.linalg.inv(_values_at_points(_TILE)).T
    # So scaled, B and A hold multiples of 1/8, which float32 has exactly.
    scale = np.abs(np.where(np.abs(b) > 1e-9, b, np.inf)).min(axis=1, keepdims=True)
    matrices = _values_at_points(4).T, np.round(8 * b / scale) / 8, _values_at_points(SIDE) * scale
    return [np.ascontiguousarray(matrix, np.float32) for matrix in matrices]


_A, _B, _G = _matrices()


class WinogradConvolution:
    """The second convolution's forward pass, with its transformed kernels and scratch space."""

    def __init__(self) -> None:
        self._kernels, self._half = empty(_PLACES * FIRST * SECOND), empty(_PLACES * PAIR)
        self._inputs, self._products = empty(_PLACES * _INPUTS), empty(_GROUP * _PRODUCTS)

    def set_weight(self, weight: Tensor) -> None:
        """Keep G g G' as (place, channel, filter), of a weight that is (filter, y, x, channel)."""
        _transform_kernels(
            weight.reshape(SECOND, -1), _G, self._products, self._half, self._kernels
        )

    def forward(self, maps: Tensor, bias: Tensor, pooled: Tensor) -> None:
        """Convolve, pool and apply ReLU. The sides of `maps` are multiples of 4."""
        _, height, width, _ = maps.shape
        scratch = self._inputs, self._products, self._half
        _convolve(maps.reshape(-1), height, width, self._kernels, bias, _A, _B, *scratch, pooled)


@inlined
def _both_sides(
    zero: Any,
    matrix: Tensor,
    source: Tensor,
    at: int,
    pitch: int,
    step: int,
    half: Tensor,
    out: Tensor,
    to: int,
    out_step: int,
) -> None:
    """Write M s M' for as many channels as the block `zero` has columns."""
    rows, depth = matrix.shape
    for x in range(depth):
        sums = zero
        for y in range(depth):
            sums = add_products(sums, matrix, y, depth, source, at + y * pitch + x * step, 0)
        store(sums, half, x * PAIR, depth * PAIR)
    for y in range(rows):
        sums = zero
        for x in range(depth):
            sums = add_products(sums, matrix, x, depth, half, (y * depth + x) * PAIR, 0)
        store(sums, out, to + y * rows * out_step, out_step)


@compiled
def _transform_kernels(weight: Tensor, g: Tensor, taps: Tensor, half: Tensor, out: Tensor) -> None:
    """Write G g G' for every kernel g to `out`."""
    for c in range(0, FIRST, 16):  # A cache line's worth of channels at a time.
        for tap in range(SIDE * SIDE):
            for i in range(16):
                for f in range(SECOND):
                    taps[(tap * 16 + i) * SECOND + f] = weight[f, tap * FIRST + c + i]
        size, zero = 16 * SECOND, zeros(_TILE, WIDEST)
        for i in range(0, size, WIDEST):
            to = c * SECOND + i
            _both_sides(zero, g, taps, i, SIDE * size, size, half, out, to, FIRST * SECOND)


@compiled
def _convolve(
    maps: Tensor,
    height: int,
    width: int,
    kernels: Tensor,
    bias: Tensor,
    a: Tensor,
    b: Tensor,
    inputs: Tensor,
    products: Tensor,
    half: Tensor,
    pooled: Tensor,
) -> None:
    """For each group of tiles: transform the inputs, multiply, transform back, and pool."""
    _, count, tops, lefts, _ = pooled.shape
    down, across = height // 4 - 1, width // 4 - 1
    tiles, zero = count * down * across, zeros(_TILE, WIDEST)
    for first in range(0, tiles, _GROUP):
        for n in range(_GROUP):
            tile = min(first + n, tiles - 1)
            image, y, x = tile // (down * across), tile // across % down, tile % across
            at = ((image * height + 4 * y) * width + 4 * x) * FIRST
            for c in range(0, FIRST, WIDEST):
                _both_sides(
                    zero,
                    b,
                    maps,
                    at + c,
                    width * FIRST,
                    FIRST,
                    half,
                    inputs,
                    n * FIRST + c,
                    _INPUTS,
                )
        for place in range(_PLACES):
            for n in range(0, min(_GROUP, tiles - first), _ROWS):
                for f in range(0, SECOND, PAIR):
                    sums = zeros(_ROWS, PAIR)
                    for c in range(FIRST):
                        at, start = (
                            place * _INPUTS + n * FIRST + c,
                            (place * FIRST + c) * SECOND + f,
                        )
                        sums = add_products(sums, inputs, at, FIRST, kernels, start, 0)
                    store(sums, products, n * _PRODUCTS + place * SECOND + f, _PRODUCTS)
        for n in range(min(_GROUP, tiles - first)):
            tile = first + n
            image, y, x = tile // (down * across), tile // across % down, tile % across
            for f in range(0, SECOND, PAIR):
                at = n * _PRODUCTS + f
                _both_sides(
                    zeros(4, PAIR), a, products, at, _TILE * SECOND, SECOND, half, inputs, 0, PAIR
                )
                for top in range(2 * y, min(2 * y + 2, tops)):
                    for left in range(2 * x, min(2 * x + 2, lefts)):
                        at = (top % 2 * 8 + left % 2 * 2) * PAIR
                        corners = load(zeros(4, PAIR), inputs, at, (0, PAIR, 4 * PAIR, 5 * PAIR))
                        corners = add_products(corners, a, 0, 0, bias, f, 0)  # A begins with 1.
                        to = ((image * tops + top) * lefts + left) * SECOND + f
                        pool(corners, pooled, to, pooled.size // 2, 0.0)
