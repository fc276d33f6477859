"""The first convolution, together with its pooling and ReLU.

Maps of features are (image, y, x, channel), and pictures are torch's (image, channel, y, x).
`pooled` is two such maps: the outputs, and the corner of a 2x2 square that each came from, from 0
to 3. `d_x` is the loss's gradient with respect to x.
"""

from task.common import Tensor
from task.training.fast.blocks import (
    PAIR,
    add_products,
    load,
    pool,
    store,
    unpool,
    zeros,
)
from task.training.fast.compiling import compiled

SIDE, FIRST, SECOND = 5, 32, 64
"""The side of a kernel, and the filters of the two convolutions."""
STRIP = SIDE * FIRST


@compiled
def first_forward(
    pictures: Tensor, taps: Tensor, bias: Tensor, tops: int, lefts: int, pooled: Tensor
) -> None:
    """Fill `tops` by `lefts` outputs of each image. `taps` is (channel, y, x, filter)."""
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


@compiled
def first_backward(
    pictures: Tensor, winners: Tensor, incoming: Tensor, tops: int, spread: Tensor, d_taps: Tensor
) -> None:
    """Add to `d_taps`, and for the bias to `spread[2]`. Its other two rows are room to unpool."""
    count, channels, height, width = pictures.shape
    _, rows, columns, _ = winners.shape
    length = spread.shape[1]
    square = (0, FIRST, length * FIRST, (length + 1) * FIRST)
    for image in range(count):
        for top in range(tops):
            for i in range(0, length // 2 * FIRST, PAIR):
                at = (image * rows + top) * columns * FIRST + i
                corners = unpool(zeros(4, PAIR), incoming, at, 0, winners, at, 0)
                store(corners, spread, i + i // FIRST * FIRST, square)
            for x in range(length):
                for f in range(FIRST):
                    spread[2, x, f] += spread[0, x, f] + spread[1, x, f]
            for line in range(channels * SIDE):
                at = ((image * channels + line // SIDE) * height + 2 * top + line % SIDE) * width
                for f in range(0, FIRST, PAIR):
                    sums = load(zeros(SIDE, PAIR), d_taps, line * STRIP + f, FIRST)
                    for y in range(2):
                        for x in range(length):
                            pixel, start = at + y * width + x, (y * length + x) * FIRST + f
                            sums = add_products(sums, pictures, pixel, 1, spread, start, 0)
                    store(sums, d_taps, line * STRIP + f, FIRST)
