"""Keeps maps of features channels-last inside a model that was not written for that.

A CPU pools such maps much faster. Only the functions listed here ever see them. Before any other
does, the map is put back in the usual order, so that views, strides and dropout's masks are what
they would have been.
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

_NAMES = {
    torch: "relu relu_ tanh sigmoid add mul max_pool2d",
    Tensor: "relu relu_ tanh sigmoid add add_ mul size dim",
    functional: "relu relu6 leaky_relu elu gelu silu hardtanh batch_norm "
    "max_pool2d avg_pool2d adaptive_avg_pool2d",
}
_BY_VALUE = {getattr(owner, name) for owner, names in _NAMES.items() for name in names.split()}
_BY_VALUE.add(vars(torch._C.TensorBase)["shape"].__get__)
_MOST_WEIGHTS_PER_INPUT = 4
"""A convolution reorders its weights on each call, which small maps do not make up for."""


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class ChannelsLast:
    def __init__(self) -> None:
        self._reordered: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        if function is torch.conv2d and len(args) > 1 and self._is_worth_it(*args[:2]):
            # Unlike `contiguous`, this also marks a map of one channel.
            args = args[0].to(memory_format=torch.channels_last), *args[1:]
        elif function not in _BY_VALUE or not self.are_usual(*tensors):
            self.restore(*tensors)
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        return result if any(result is tensor for tensor in tensors) else self.adopt(result)

    def adopt(self, result: Any) -> Any:
        """Note a new tensor. One with a side of 1 may be in both orders, by its strides."""
        is_map = isinstance(result, Tensor) and result.dim() == 4
        if is_map and (result.stride(1) == 1 or not result.is_contiguous()):
            self._reordered[id(result)] = result
        return result

    def restore(self, *tensors: Tensor) -> None:
        """Put maps back in the usual order. They stay the same objects, also to autograd."""
        for tensor in tensors:
            if self._reordered.pop(id(tensor), None) is not None:
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)

    def are_usual(self, *tensors: Tensor) -> bool:
        """Tell whether plain PyTorch would have each of them in the usual order."""
        return all(id(tensor) in self._reordered or tensor.is_contiguous() for tensor in tensors)

    def _is_worth_it(self, maps: Tensor, weight: Tensor) -> bool:
        is_large = weight.numel() <= _MOST_WEIGHTS_PER_INPUT * maps.numel()
        return maps.dim() == weight.dim() == 4 and is_large and self.are_usual(maps, weight)
