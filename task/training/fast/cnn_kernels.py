"""Compiled loops for the parts of the CNN where torch's general ones waste the most.

Pooling passes a gradient to one output in four, and ReLU stops much of what is left, but a dense
backward pass multiplies the zeros all the same. The sizes are constants so that the compiler can
unroll and vectorise. Maps of features are (image, y, x, channel), and pictures are torch's
(image, channel, y, x). A winner is the corner of a 2x2 square that pooling chose, from 0 to 3.
`d_x` is the loss's gradient with respect to x.
"""

import numpy as np

from task.common import Tensor
from task.training.fast.compiling import compiled

SIDE, FIRST, SECOND = 5, 32, 64
"""The side of a kernel, and the filters of the two convolutions."""
_STRIP = SIDE * FIRST
_NO_WINNER = 4
"""ReLU stopped this output."""


@compiled
def _pool(corners: Tensor, bias: Tensor, outputs: Tensor, winners: Tensor) -> None:
    for f in range(len(bias)):
        best, winner = corners[0, f], 0
        for corner in range(1, 4):
            # As in torch, a NaN wins and is never beaten by a number.
            better = (corners[corner, f] > best) | np.isnan(corners[corner, f])
            best, winner = (corners[corner, f], corner) if better else (best, winner)
        best += bias[f]
        outputs[f], winners[f] = (0, _NO_WINNER) if best <= 0 else (best, winner)


@compiled
def _copy_square(
    pictures: Tensor, image: int, channel: int, top: int, left: int, to: Tensor
) -> None:
    """Copy the pixels under the four windows that one pooled output chooses from."""
    for y in range(SIDE + 1):
        for x in range(SIDE + 1):
            to[y * (SIDE + 1) + x] = pictures[image, channel, 2 * top + y, 2 * left + x]


@compiled
def first_forward(pictures: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve, pool and apply ReLU. `weight` is (channel, y, x, filter)."""
    count, channels, height, width = pictures.shape
    shape = (count, (height - SIDE + 1) // 2, (width - SIDE + 1) // 2, FIRST)
    outputs, winners = np.empty(shape, np.float32), np.empty(shape, np.int32)
    corners, square = np.empty((4, FIRST), np.float32), np.empty((SIDE + 1) ** 2, np.float32)
    taps = weight.reshape(channels, -1).copy()
    for image, top, left in np.ndindex(shape[:3]):
        for f in range(FIRST):
            corners[0, f] = corners[1, f] = corners[2, f] = corners[3, f] = 0
        for channel in range(channels):
            _copy_square(pictures, image, channel, top, left, square)
            for y in range(SIDE):
                for f in range(FIRST):
                    a, b, c, d = corners[0, f], corners[1, f], corners[2, f], corners[3, f]
                    for x in range(SIDE):
                        tap, at = taps[channel, (y * SIDE + x) * FIRST + f], y * (SIDE + 1) + x
                        a += tap * square[at]
                        b += tap * square[at + 1]
                        c += tap * square[at + SIDE + 1]
                        d += tap * square[at + SIDE + 2]
                    corners[0, f], corners[1, f], corners[2, f], corners[3, f] = a, b, c, d
        _pool(corners, bias, outputs[image, top, left], winners[image, top, left])
    return outputs, winners


@compiled
def first_backward(pictures: Tensor, winners: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weight, as `first_forward` takes it, and of the bias."""
    channels = pictures.shape[1]
    d_taps = np.zeros((channels, SIDE**2 * FIRST), np.float32)
    d_bias = np.zeros(FIRST, np.float32)
    corners, square = np.empty((4, FIRST), np.float32), np.empty((SIDE + 1) ** 2, np.float32)
    for image, top, left in np.ndindex(winners.shape[:3]):
        for f in range(FIRST):
            value, winner = incoming[image, top, left, f], winners[image, top, left, f]
            for corner in range(4):
                corners[corner, f] = value if winner == corner else np.float32(0)
            d_bias[f] += np.float32(0) if winner == _NO_WINNER else value
        for channel in range(channels):
            _copy_square(pictures, image, channel, top, left, square)
            for y in range(SIDE):
                for f in range(FIRST):
                    a, b, c, d = corners[0, f], corners[1, f], corners[2, f], corners[3, f]
                    for x in range(SIDE):
                        tap, at = (y * SIDE + x) * FIRST + f, y * (SIDE + 1) + x
                        above = d_taps[channel, tap] + a * square[at] + b * square[at + 1]
                        below = c * square[at + SIDE + 1] + d * square[at + SIDE + 2]
                        d_taps[channel, tap] = above + below
    return d_taps.reshape(channels, SIDE, SIDE, FIRST), d_bias


@compiled
def second_pool(maps: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Add the bias, pool and apply ReLU."""
    count, height, width, _ = maps.shape
    shape = (count, height // 2, width // 2, SECOND)
    outputs, winners = np.empty(shape, np.float32), np.empty(shape, np.int32)
    corners = np.empty((4, SECOND), np.float32)
    for image, top, left in np.ndindex(shape[:3]):
        for corner in range(4):
            for f in range(SECOND):
                corners[corner, f] = maps[image, 2 * top + corner // 2, 2 * left + corner % 2, f]
        _pool(corners, bias, outputs[image, top, left], winners[image, top, left])
    return outputs, winners


@compiled
def _add_windows(
    out: Tensor,
    at: int,
    pitch: int,
    table: Tensor,
    table_pitch: int,
    starts: Tensor,
    weights: Tensor,
) -> None:
    """Add to a window of `out` the weighted windows of `table`, whose rows are a pitch apart.

    Four at a time, which spares three of four loads and stores. Unsigned indices spare the test
    for negative ones, which would keep the loop from being vectorised.
    """
    for n in range(0, len(starts), 4):
        a, b, c, d = weights[n], weights[n + 1], weights[n + 2], weights[n + 3]
        for y in range(SIDE):
            to, down = np.uint64(at + y * pitch), y * table_pitch
            i, j = np.uint64(starts[n] + down), np.uint64(starts[n + 1] + down)
            k, m = np.uint64(starts[n + 2] + down), np.uint64(starts[n + 3] + down)
            for x in range(np.uint64(_STRIP)):
                partial = out[to + x] + a * table[i + x] + b * table[j + x]
                out[to + x] = partial + c * table[k + x] + d * table[m + x]


@compiled
def _padded(starts: Tensor, weights: Tensor, used: int) -> tuple[Tensor, Tensor]:
    while used % 4:
        starts[used], weights[used] = starts[0], 0
        used += 1
    return starts[:used], weights[:used]


@compiled
def second_backward(
    maps: Tensor, weight: Tensor, winners: Tensor, incoming: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the maps, the weight and the bias. `weight` is (filter, y, x, in)."""
    count, tops, lefts, _ = winners.shape
    d_maps, d_weight = np.zeros_like(maps), np.zeros_like(weight)
    d_bias = np.zeros(SECOND, np.float32)
    pixels, d_pixels = maps.reshape(-1), d_maps.reshape(-1)
    kernels, d_kernels = weight.reshape(-1), d_weight.reshape(-1)
    height, pitch, room = maps.shape[1], maps.shape[2] * FIRST, max(tops * lefts, SECOND) + 4
    starts, weights = np.empty(room, np.int64), np.empty(room, np.float32)
    for image in range(count):
        for f in range(SECOND):
            used = 0
            for top, left in np.ndindex(tops, lefts):
                # Each is written, and only a winner is kept: a branch would often be mispredicted.
                corner = winners[image, top, left, f]
                y, x = image * height + 2 * top + (corner >> 1), 2 * left + (corner & 1)
                starts[used], weights[used] = y * pitch + x * FIRST, incoming[image, top, left, f]
                used += corner != _NO_WINNER
            d_bias[f] += weights[:used].sum()
            rows, values = _padded(starts, weights, used)
            _add_windows(d_kernels, f * SIDE * _STRIP, _STRIP, pixels, pitch, rows, values)
        for top, left, corner in np.ndindex(tops, lefts, 4):
            used = 0
            for f in range(SECOND):
                starts[used], weights[used] = f * SIDE * _STRIP, incoming[image, top, left, f]
                used += winners[image, top, left, f] == corner
            y, x = image * height + 2 * top + (corner >> 1), 2 * left + (corner & 1)
            rows, values = _padded(starts, weights, used)
            _add_windows(d_pixels, y * pitch + x * FIRST, pitch, kernels, _STRIP, rows, values)
    return d_maps, d_weight, d_bias
