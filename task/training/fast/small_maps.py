"""Convolves small feature maps with one matrix product for each kernel position, or tap.

On small images, the last layers of a ResNet or a VGG have millions of weights for a few pixels.
Torch's convolution then spends most of its time on reordering the weights, and on multiplying the
padding's zeros. Here the weights stay where they are, and a tap sees only the pixels under it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from task.training.loop import Forward
from task.training.optimizers import FactoredGradient

_FEWEST_WEIGHTS, _MOST_PIXELS = 1 << 18, 16
"""With fewer weights, or more pixels in an output map, torch's own convolution is as quick."""

Window = tuple[slice, slice]


class _Tap(NamedTuple):
    """A position in the kernel, the output pixels that it adds to, and the pixels that it reads."""

    row: int
    column: int
    outputs: Window
    inputs: Window

    def of(self, weight: Tensor) -> Tensor:
        """Return a view of this tap's matrix, by output channel and input channel."""
        return weight[:, :, self.row, self.column]


class Geometry(NamedTuple):
    """The size of a convolution's output maps, and the taps that meet more than padding."""

    size: tuple[int, int]
    taps: tuple[_Tap, ...]


def has_large_kernels(model: nn.Module) -> bool:
    """Tell whether a model has a convolution with enough weights to gain from this path."""
    return any(p.dim() == 4 and p.numel() >= _FEWEST_WEIGHTS for p in model.parameters())


def with_taps(forward: Forward) -> Forward:
    """Wrap `forward` so that it uses `ConvolutionByTaps` where that is quicker."""

    def by_taps(*inputs: Tensor) -> Tensor:
        with _ByTaps():
            return forward(*inputs)

    return by_taps


class _ByTaps(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if geometry := geometry_if_small(function, args):
            return ConvolutionByTaps.apply(*args[:3], geometry)
        return function(*args, **(kwargs or {}))


def geometry_if_small(function: Callable[..., Any], args: Sequence[Any]) -> Geometry | None:
    """Return the geometry of a call into torch, if it is a convolution that is quicker by taps."""
    if function is not torch.conv2d or len(args) != 7:  # As `nn.Conv2d` calls it.
        return None
    maps, weight, _, stride, padding, dilation, groups = args
    is_usual = (
        weight.numel() >= _FEWEST_WEIGHTS
        and type(maps) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and maps.layout == weight.layout == torch.strided
        and maps.is_floating_point()
        and not torch.is_autocast_enabled("cpu")
        and (maps.dim(), weight.dim(), groups, dilation) == (4, 4, 1, (1, 1))
        and type(stride) is type(padding) is tuple
        and len(stride) == len(padding) == 2
        and maps.shape[1] == weight.shape[1]
        and maps.numel() > 0
    )
    if not is_usual:
        return None
    geometry = _geometry(maps.shape[2:], weight.shape[2:], stride, padding)
    height, width = geometry.size
    return geometry if geometry.taps and height * width <= _MOST_PIXELS else None


@lru_cache(maxsize=256)
def _geometry(
    size: Sequence[int], kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Geometry:
    (height, rows), (width, columns) = map(_along_axis, size, kernel, stride, padding)
    taps = (_Tap(i, j, (y, x), (v, u)) for (i, y, v), (j, x, u) in product(rows, columns))
    return Geometry((height, width), tuple(taps))


def _along_axis(
    size: int, kernel: int, stride: int, padding: int
) -> tuple[int, list[tuple[int, slice, slice]]]:
    """Return the output's length, and each kernel position with its outputs and its inputs."""
    length, spans = (size + 2 * padding - kernel) // stride + 1, []
    for position in range(kernel):
        offset = position - padding
        if inside := [at for at in range(length) if 0 <= at * stride + offset < size]:
            first, last = inside[0], inside[-1]
            inputs = slice(first * stride + offset, last * stride + offset + 1, stride)
            spans.append((position, slice(first, last + 1), inputs))
    return length, spans


class ConvolutionByTaps(torch.autograd.Function):
    """Computes `torch.conv2d` as a sum of matrix products, one for each tap."""

    @staticmethod
    def forward(
        context: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        context.save_for_backward(maps, weight)
        context.geometry = geometry
        inputs, outputs = _by_pixel(maps), maps.new_zeros(*geometry.size, len(maps), len(weight))
        for tap in geometry.taps:
            outputs[tap.outputs].add_(inputs[tap.inputs].contiguous() @ tap.of(weight).t())
        if bias is not None:
            outputs += bias
        is_last = _is_channels_last(maps) or _is_channels_last(weight)
        order = torch.channels_last if is_last else torch.contiguous_format
        return outputs.permute(2, 3, 0, 1).clone(memory_format=order)

    @staticmethod
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), geometry = context.saved_tensors, context.geometry
        needs_maps, needs_weight, needs_bias, _ = context.needs_input_grad
        d_maps = d_weight = d_bias = None
        if needs_maps:
            outputs = _by_pixel(incoming[0])
            inputs = maps.new_zeros(*maps.shape[2:], *maps.shape[:2])
            for tap in geometry.taps:
                inputs[tap.inputs].add_(outputs[tap.outputs].contiguous() @ tap.of(weight))
            d_maps = inputs.permute(2, 3, 0, 1)
        if needs_weight:
            d_weight = TapGradient(incoming[0], maps, geometry, weight).to_dense()
        if needs_bias:
            d_bias = incoming[0].sum((0, 2, 3))
        return d_maps, d_weight, d_bias, None


@dataclass(frozen=True)
class TapGradient(FactoredGradient):
    """A kernel's gradient, from that of the output maps (`left`) and the input maps (`right`)."""

    geometry: Geometry
    weight: Tensor

    def to_dense(self) -> Tensor:
        dense = torch.zeros_like(self.weight)
        self.add_to(dense, 1.0, 1.0)
        return dense

    def add_to(self, tensor: Tensor, factor: float, kept: float) -> None:
        if kept != 1:
            tensor.mul_(kept)
        outputs, inputs = _by_pixel(self.left), _by_pixel(self.right)
        for tap in self.geometry.taps:
            left, right = outputs[tap.outputs].flatten(0, 2), inputs[tap.inputs].flatten(0, 2)
            tap.of(tensor).addmm_(left.t(), right, alpha=factor)


def _by_pixel(maps: Tensor) -> Tensor:
    """Return the maps by row, column, sample and channel."""
    return maps.permute(2, 3, 0, 1).contiguous()


def _is_channels_last(tensor: Tensor) -> bool:
    """Tell whether a tensor is stored channels-last."""
    # By the strides, as torch decides it: `is_contiguous` accepts a 1x1 map in both formats.
    return tensor.stride(1) < tensor.stride(3)
