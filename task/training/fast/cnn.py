"""The CNN on a CPU, without autograd and with the loops of `cnn_kernels`."""

import numpy as np
import torch
from torch.nn import functional

from task.common import Tensor
from task.training.fast import cnn_kernels
from task.training.gradients import Derivatives, Gradient, Outer


class CnnKernels:
    def __init__(self, model: torch.nn.Module) -> None:
        self._names = [name for name, _ in model.named_parameters()]
        self._weights = [parameter.detach() for parameter in model.parameters()]

    def features(self, pictures: torch.Tensor) -> tuple[torch.Tensor]:
        """Return what the last layer takes."""
        return self._forward(pictures.contiguous().numpy())[-1:]

    def __call__(self, labels: torch.Tensor, images: torch.Tensor) -> Derivatives:
        """Return the mean cross-entropy and its gradients."""
        _, _, conv2, _, fc1, _, fc, fc_bias = self._weights
        pictures = images.contiguous().numpy()
        first, first_winners, second_winners, flat, hidden = self._forward(pictures)
        logits = functional.linear(hidden, fc, fc_bias)
        loss, d_logits = _cross_entropy_and_gradient(logits.numpy(), labels.numpy())

        d_output = torch.from_numpy(d_logits)
        d_hidden = (d_output @ fc).mul_(hidden > 0)
        count, tops, lefts, filters = second_winners.shape
        d_second = _channels_last((d_hidden @ fc1).view(count, filters, tops, lefts))
        d_first, d_conv2, d_conv2_bias = cnn_kernels.second_backward(
            first, _channels_last(conv2), second_winners, d_second
        )
        d_conv1, d_conv1_bias = cnn_kernels.first_backward(pictures, first_winners, d_first)
        d_conv1, d_conv2 = d_conv1.transpose(3, 0, 1, 2), d_conv2.transpose(0, 3, 1, 2)
        convolutions = (d_conv1, d_conv1_bias, d_conv2, d_conv2_bias)
        gradients: list[Gradient] = [torch.from_numpy(array) for array in convolutions]
        gradients += [Outer(d_hidden.t(), flat), d_hidden.sum(0)]
        gradients += [Outer(d_output.t(), hidden), d_output.sum(0)]
        return logits, loss, dict(zip(self._names, gradients, strict=True))

    def _forward(
        self, pictures: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, torch.Tensor, torch.Tensor]:
        conv1, conv1_bias, conv2, conv2_bias, fc1, fc1_bias, _, _ = self._weights
        taps = np.ascontiguousarray(conv1.numpy().transpose(1, 2, 3, 0))
        first, first_winners = cnn_kernels.first_forward(pictures, taps, conv1_bias.numpy())
        maps = functional.conv2d(torch.from_numpy(first.transpose(0, 3, 1, 2)), conv2)
        second, second_winners = cnn_kernels.second_pool(_channels_last(maps), conv2_bias.numpy())
        flat = torch.from_numpy(second.transpose(0, 3, 1, 2).reshape(len(second), -1))
        hidden = functional.linear(flat, fc1, fc1_bias).relu_()
        return first, first_winners, second_winners, flat, hidden


def _channels_last(maps: torch.Tensor) -> Tensor:
    return np.ascontiguousarray(maps.numpy().transpose(0, 2, 3, 1))


@np.errstate(all="ignore")  # Divergence is reported from the loss.
def _cross_entropy_and_gradient(logits: Tensor, labels: Tensor) -> tuple[torch.Tensor, Tensor]:
    """Return the batch's mean loss, and its gradient with respect to `logits`."""
    each, shifted = np.arange(len(labels)), logits - logits.max(axis=1, keepdims=True)
    gradient = np.exp(shifted)
    total = gradient.sum(axis=1, keepdims=True)
    loss = (np.log(total).sum() - shifted[each, labels].sum()) / len(labels)
    gradient /= total
    gradient[each, labels] -= 1
    gradient /= len(labels)
    return torch.from_numpy(np.asarray(loss)), gradient
