"""Finds, in any model, a convolution that goes straight into 2x2 max-pooling, with or without ReLU.

The first step only watches the model's calls. Where nothing else saw the maps between them, later
steps hand the model an empty stand-in, and compute all three at once when it asks for the pooling.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn import functional

from task.training.fast.channels_last import ChannelsLast, tensors_in

_RELUS = {functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_POOLS = {functional.max_pool2d, torch.max_pool2d}
# The loops have one thread, and need the weights in its cache and a window's rows in its registers.
_MOST_THREADS, _MOST_WEIGHTS, _MOST_ROWS = 2, 1 << 17, 7


@dataclass
class _Chain:
    maps: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, int]
    padding: tuple[int, int]
    latest: Tensor | None = None
    has_relu: bool = False


class Fusion:
    def __init__(self) -> None:
        self._layout = ChannelsLast()
        self._chain: _Chain | None = None
        self._is_first = True
        # Convolutions go by the ids of their weights.
        self._fused: set[int] = set()
        self._exposed: set[int] = set()
        self._between: dict[int, tuple[ref[Tensor], int]] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        chain, self._chain = self._chain, None
        if chain and args and args[0] is chain.latest and torch.is_grad_enabled():
            if function in _RELUS:
                chain.has_relu = True
                return self._extend(chain, function, args, kwargs)
            if function in _POOLS and _halves(*args[1:], **kwargs):
                return self._pool(chain)
        if chain:
            self._exposed.add(id(chain.weight))
        for tensor in tensors_in((args, kwargs)):
            between, weight = self._between.get(id(tensor), (None, 0))
            if between and between() is tensor:
                self._exposed.add(weight)
        if self._exposed and not self._is_first:
            raise RuntimeError("the model now needs maps that it did not on its first step")
        chain = self._begin(*args, **kwargs) if function is torch.conv2d and not kwargs else None
        if chain:
            return self._extend(chain, function, args, kwargs)
        return self._layout.call(function, args, kwargs)

    def finish(self, outputs: object) -> bool:
        """End a forward pass, and tell whether the model saw no stand-in that it should not."""
        self._layout.restore(*tensors_in(outputs))
        self._chain = None
        self._exposed |= {weight for kept, weight in self._between.values() if kept() is not None}
        is_sound = self._is_first or not self._exposed
        self._fused -= self._exposed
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
        is_wanted = (
            isinstance(weight, nn.Parameter) if self._is_first else id(weight) in self._fused
        )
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
            and torch.get_num_threads() <= _MOST_THREADS
            and torch.is_grad_enabled()
            and not torch.is_autocast_enabled("cpu")
            and self._layout.are_usual(maps, weight)
        )
        return _Chain(maps, weight, bias, _pair(stride), _pair(padding)) if is_possible else None

    def _extend(
        self, chain: _Chain, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        if self._is_first:
            latest: Tensor = self._layout.call(function, args, kwargs)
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
            self._fused.add(id(chain.weight))
            # A copy, so that only the model itself can keep the maps alive.
            return self._layout.adopt(functional.max_pool2d(chain.latest.clone(), 2))
        from task.training.fast.pooled import PooledConvolution

        inputs = chain.maps, chain.weight, chain.bias, chain.stride, chain.padding, chain.has_relu
        return self._layout.adopt(PooledConvolution.apply(*inputs))


def _halves(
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
