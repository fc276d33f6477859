"""Fuses a convolution, an optional ReLU and 2x2 max-pooling into one operation, in any model.

The first step also computes the feature maps between these three operations, and watches what the
model does with them. If nothing else used them, later steps hand the model an empty placeholder,
and compute all three at once when it asks for the pooling. Every tensor that the model gets has the
strides that plain PyTorch would give it.

The fused loop needs float32, at most 131,072 weights, and at most two threads. Other large
max-pools are only made to search in channels-last order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn import functional

_RELUS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_POOLS = {functional.max_pool2d, torch.max_pool2d}
# The loops have one thread, and need the weights in its cache and a window's rows in its registers.
MOST_THREADS, _MOST_WEIGHTS, _MOST_ROWS = 2, 1 << 17, 7


@dataclass
class _Chain:
    """A convolution that may yet be fused, and the `latest` tensor that the model got from it."""

    maps: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, int]
    padding: tuple[int, int]
    latest: Tensor | None = None
    has_relu: bool = False


class ConvPoolFuser:
    """Follows a model's calls into torch over the steps of one fit, and fuses those that it can.

    Attributes:
        has_helped: Whether any call has been, or will be, made faster.
    """

    def __init__(self) -> None:
        self.has_helped = False
        self._chain: _Chain | None = None
        self._is_first = True
        # Each convolution is known by the id of its weight. These are fused, in this memory format.
        self._fused: dict[int, torch.memory_format] = {}
        # These cannot be, because the model has used their intermediate maps for something else.
        self._exposed: set[int] = set()
        # The intermediate maps of this forward pass by id, each with its convolution.
        self._between: dict[int, tuple[ref[Tensor], int]] = {}

    @property
    def has_fused(self) -> bool:
        """Whether any convolution runs in the compiled loop."""
        return bool(self._fused)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Carry out one of the model's calls, or defer it to the fused operation."""
        chain, self._chain = self._chain, None
        if chain and args and args[0] is chain.latest and torch.is_grad_enabled():
            if function in _RELUS:
                chain.has_relu = True
                return self._extend(chain, function, args, kwargs)
            if function in _POOLS and _is_2x2_pool(*args[1:], **kwargs):
                return self._pool(chain)
        if chain:
            self._exposed.add(id(chain.weight))
        for tensor in _tensors_in((args, kwargs)) if self._between else ():
            between, weight = self._between.get(id(tensor), (None, 0))
            if between and between() is tensor:
                self._exposed.add(weight)
        if self._exposed and not self._is_first:
            raise RuntimeError("the model now needs maps that it did not on its first step")
        chain = self._begin(*args, **kwargs) if function is torch.conv2d and not kwargs else None
        if chain:
            return self._extend(chain, function, args, kwargs)
        if function in _POOLS and args and _is_slow_to_pool(args[0]):
            self.has_helped = True
            return _pool_channels_last(*args, **kwargs)
        return function(*args, **kwargs)

    def finish(self) -> bool:
        """End a forward pass, and tell whether the model used no placeholder as if it were real."""
        self._chain = None
        self._exposed |= {weight for kept, weight in self._between.values() if kept() is not None}
        is_sound = self._is_first or not self._exposed
        self._fused = {key: order for key, order in self._fused.items() if key not in self._exposed}
        self.has_helped |= self.has_fused
        self._is_first, self._exposed, self._between = False, set(), {}
        return is_sound

    def _begin(
        self,
        maps: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> _Chain | None:
        """Start a chain, if the fused loop can run a convolution with these arguments."""
        is_wanted = type(weight) is nn.Parameter if self._is_first else id(weight) in self._fused
        is_possible = (
            is_wanted
            and (groups, _pair(dilation), maps.dim(), weight.dim()) == (1, (1, 1), 4, 4)
            and type(maps) is Tensor
            and maps.dtype == weight.dtype == torch.float32
            and maps.shape[1] == weight.shape[1]
            and maps.numel() > 0
            and not isinstance(padding, str)
            and weight.numel() <= _MOST_WEIGHTS
            and weight.shape[2] <= _MOST_ROWS
            and torch.get_num_threads() <= MOST_THREADS
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cpu")
            and maps.layout == torch.strided
        )
        return _Chain(maps, weight, bias, _pair(stride), _pair(padding)) if is_possible else None

    def _extend(
        self, chain: _Chain, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """Return the real result in the first step, and a placeholder in later ones."""
        if self._is_first:
            latest: Tensor = function(*args, **kwargs)
        elif function in (torch.relu_, Tensor.relu_) or kwargs.get("inplace"):
            latest = args[0]
        else:
            # It has no values, so code that gets round torch's functions fails on it.
            latest = torch.empty(0, device="meta")
        self._chain, chain.latest = chain, latest
        self._between[id(latest)] = ref(latest), id(chain.weight)
        return latest

    def _pool(self, chain: _Chain) -> Any:
        if self._is_first and chain.latest is not None:
            is_usual = chain.latest.is_contiguous()
            order = torch.contiguous_format if is_usual else torch.channels_last
            if self._fused.setdefault(id(chain.weight), order) != order:
                self._exposed.add(id(chain.weight))
            if id(chain.weight) in self._exposed:
                # A copy, so that only the model itself can keep the maps alive.
                return self.call(functional.max_pool2d, (chain.latest.clone(), 2), {})
        from task.training.fast.kernels.conv_pool import FusedConvPool

        inputs = chain.maps, chain.weight, chain.bias, chain.stride, chain.padding, chain.has_relu
        return FusedConvPool.apply(*inputs, self._fused[id(chain.weight)])


def _is_slow_to_pool(maps: Tensor) -> bool:
    is_usual = type(maps) is Tensor and maps.dim() == 4 and maps.is_contiguous()
    return is_usual and maps.shape[1] >= 16 and maps.stride(1) > 1 and maps.numel() >= 1 << 15


def _pool_channels_last(maps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Max-pool by a search in channels-last order, the only one that torch vectorises."""
    reordered = maps.detach().contiguous(memory_format=torch.channels_last)
    places = functional.max_pool2d_with_indices(reordered, *args, **kwargs)[1].contiguous()
    return maps.flatten(2).gather(2, places.flatten(2)).view(places.shape)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _is_2x2_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> bool:
    geometry = [_pair(value) for value in (kernel_size, stride or kernel_size, padding, dilation)]
    return geometry == [(2, 2), (2, 2), (0, 0), (1, 1)] and not (ceil_mode or return_indices)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
