"""The built-in CNN's forward and backward passes, put together from the compiled loops."""

from functools import cache

import numpy as np
import torch
from torch import from_numpy
from torch.nn import functional

from task.common import Tensor
from task.training.fast.kernels import linear
from task.training.fast.kernels.cnn_convolutions import (
    FIRST,
    SECOND,
    SIDE,
    WinogradConvolution,
    first_forward,
)
from task.training.fast.kernels.conv_pool import find_windows
from task.training.fast.kernels.simd import cleared, empty
from task.training.fast.manual_backward import SMALL_BATCH
from task.training.loop import Autograd, BatchGradients
from task.training.optimizers import FactoredGradient, Gradient


class CompiledCnn:
    """The gradient function of a model that `is_cnn`. It reads the model's own parameters.

    Args:
        tail: Replaces the model's last layer and the loss, which is else the mean cross-entropy.
    """

    def __init__(self, model: torch.nn.Module, tail: Autograd | None = None) -> None:
        self._tail = tail
        self._names = [name for name, _ in model.named_parameters()]
        self._weights = [parameter.detach().numpy() for parameter in model.parameters()]
        # Arrays that never leave this class are used again, and their margins stay zero.
        self._scratch = cache(lambda _name, *shape: cleared(*shape))
        self._second = WinogradConvolution()
        self._read_kernels()

    def features(self, images: torch.Tensor) -> tuple[torch.Tensor]:
        """Return the last layer's inputs. The base must not have changed since this was made."""
        return (from_numpy(self._forward(images.contiguous().numpy())[-1]),)

    @np.errstate(all="ignore")  # Divergence is reported from the loss.
    def __call__(self, labels: torch.Tensor, images: torch.Tensor) -> BatchGradients:
        fc1, pictures = self._weights[4], images.contiguous().numpy()
        self._read_kernels()
        first, second, flat, hidden = self._forward(pictures)

        (logits, loss, of_tail), d_hidden = self._last_layer(labels, hidden)
        d_hidden *= hidden > 0
        factors = from_numpy(d_hidden.T), from_numpy(flat)
        if len(flat) <= SMALL_BATCH:
            d_fc1: FactoredGradient = linear.SparseFactoredGradient(*factors)
            d_flat = linear.inputs_gradient(d_hidden, fc1)
        else:
            d_fc1 = FactoredGradient(*factors)
            d_flat = (from_numpy(d_hidden) @ from_numpy(fc1)).numpy()

        arrays = [*self._backward(pictures, first, second, d_flat), d_hidden.sum(0)]
        gradients: list[Gradient] = [from_numpy(array) for array in arrays]
        gradients.insert(4, d_fc1)  # After the convolutions' weights and biases.
        return logits, loss, dict(zip(self._names[:-2], gradients, strict=True)) | of_tail

    def _last_layer(self, labels: torch.Tensor, hidden: Tensor) -> tuple[BatchGradients, Tensor]:
        """Differentiate the last layer and the loss, and also return the gradient of `hidden`."""
        if self._tail:
            inputs = from_numpy(hidden).requires_grad_()
            outputs = self._tail.forward(inputs)
            mean = self._tail.loss(outputs, labels)
            found = self._tail.gradients(mean, {**self._tail.parameters, None: inputs})
            return (outputs, mean, found), found.pop(None).to_dense().contiguous().numpy()
        batch = hidden, labels.contiguous().numpy()
        logits, loss, of_last, d_hidden = linear.last_layer_pass(*batch, *self._weights[-2:])
        return (logits, loss, dict(zip(self._names[-2:], of_last, strict=True))), d_hidden

    def _read_kernels(self) -> None:
        """Copy the convolutions' present weights into the orders that the loops read."""
        taps = self._weights[0].transpose(1, 2, 3, 0)
        self._taps = self._scratch("taps", *taps.shape)
        self._taps[:] = taps
        self._kernels = np.ascontiguousarray(self._weights[2].transpose(0, 2, 3, 1))
        self._second.set_weight(self._kernels)

    @np.errstate(all="ignore")
    def _forward(self, pictures: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return both convolutions' pooled outputs, and the inputs of both linear layers."""
        _, conv1_bias, _, conv2_bias, fc1, fc1_bias, _, _ = self._weights
        count, _, height, width = pictures.shape
        # The pooled outputs of the second convolution, down and across, and then of the first.
        tops, lefts = (height - 12) // 4, (width - 12) // 4
        rows, columns = 2 * tops + 4, 2 * lefts + 4
        # Winograd's tiles need sides that are multiples of 4.
        first = self._scratch("first", 2, count, rows + rows % 4, columns + columns % 4, FIRST)
        first_forward(pictures, self._taps, conv1_bias, rows, columns, first)
        second = self._scratch("second", 2, count, tops, lefts, SECOND)
        self._second.forward(first[0], conv2_bias, second)

        # `fc1` takes the features in torch's order, by channel first.
        flat = empty(count, SECOND * tops * lefts)
        flat.reshape(count, SECOND, tops, lefts)[:] = second[0].transpose(0, 3, 1, 2)
        if count > SMALL_BATCH:
            hidden = functional.linear(from_numpy(flat), from_numpy(fc1), from_numpy(fc1_bias))
            return first, second, flat, hidden.relu_().numpy()
        return first, second, flat, np.maximum(linear.layer_outputs(flat, fc1, fc1_bias), 0)

    def _backward(
        self, pictures: Tensor, first: Tensor, second: Tensor, d_flat: Tensor
    ) -> list[Tensor]:
        """Return the gradients of the two convolutions' weights and biases."""
        _, count, tops, lefts, _ = second.shape
        d_second = np.ascontiguousarray(
            d_flat.reshape(count, SECOND, tops, lefts).transpose(0, 2, 3, 1)
        )
        windows = find_windows(first.shape[1:], SIDE, SIDE, (1, 1), (0, 0), (tops, lefts))
        d_kernels, d_bias = windows.d_weight(d_second, second[1], first[0])
        d_first = windows.d_maps(d_second, second[1], self._kernels)
        images = pictures.transpose(0, 2, 3, 1)
        # The windows of the margin lie outside the images, but have no gradient and are never read.
        windows = find_windows(images.shape, SIDE, SIDE, (1, 1), (0, 0), first.shape[2:4])
        d_taps, d_first_bias = windows.d_weight(d_first, first[1], windows.padded(images))
        d_conv1 = np.empty_like(self._weights[0])  # A step is fastest where the strides agree.
        d_conv1[:] = d_taps.transpose(0, 3, 1, 2)
        return [d_conv1, d_first_bias, d_kernels.transpose(0, 3, 1, 2), d_bias]
