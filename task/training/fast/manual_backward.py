"""Backward passes written out by hand, for steps so small that autograd's overhead would dominate.

They call the operations that autograd would, in its order, so the results are its own to the byte.
The loss is the mean cross-entropy, and `d_x` is its gradient with respect to x.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from task.training.fast.perceptron import Layer
from task.training.loop import BatchGradients
from task.training.optimizers import FactoredGradient, Gradient

SMALLEST_FACTORED = 1 << 16
"""The fewest weights for which a linear layer's gradient is kept as factors."""
SMALL_BATCH = 16
"""The most samples for which a linear layer's compiled loops are faster than torch's products."""
_aten = torch.ops.aten
_MEAN, _IGNORED = 1, -100  # The loss's reduction and its ignored label, as aten takes them.


def last_layer_gradients(
    parameters: dict[str, Tensor], labels: Tensor, features: Tensor
) -> BatchGradients:
    """Differentiate a linear layer, whose weight and bias are the `parameters`."""
    logits = functional.linear(features, *parameters.values())
    loss, d_logits = loss_and_gradient(logits, labels)
    gradients = d_logits.t() @ features, d_logits.sum(0)
    return logits, loss, dict(zip(parameters, gradients, strict=True))


class PerceptronGradients:
    """The gradient function of a model that has these `perceptron_layers` and `parameters`."""

    def __init__(self, layers: Sequence[Layer], parameters: Mapping[str, Tensor]) -> None:
        self.layers, self._names = layers, list(parameters)
        self.weights = [parameters[f"{layer.name}.weight"].detach() for layer in layers]
        self.biases = [parameters[f"{layer.name}.bias"].detach() for layer in layers]

    def __call__(self, labels: Tensor, inputs: Tensor) -> BatchGradients:
        values = [inputs.reshape(len(inputs), -1)]
        for layer, weight, bias in zip(self.layers, self.weights, self.biases, strict=True):
            outputs = functional.linear(values[-1], weight, bias)
            values.append(outputs.relu_() if layer.has_relu else outputs)

        loss, incoming = loss_and_gradient(values[-1], labels)
        gradients: dict[str, Gradient] = {}
        for number, (name, has_relu) in reversed(list(enumerate(self.layers))):
            if has_relu:
                incoming = relu_gradient(incoming, values[number + 1])
            found = linear_gradients(incoming, values[number])
            gradients[f"{name}.weight"], gradients[f"{name}.bias"] = found
            if number:
                incoming = incoming.mm(self.weights[number])
        return values[-1], loss, {name: gradients[name] for name in self._names}


class SmallCnnGradients:
    """The gradient function of the built-in CNN, with the 3x3 kernels it has for small images."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = {name: p.detach() for name, p in model.named_parameters()}

    def __call__(self, labels: Tensor, images: Tensor) -> BatchGradients:
        conv1, conv1_bias, conv2, conv2_bias, fc1, fc1_bias, fc, fc_bias = self._parameters.values()
        maps, stages = images, []
        for weight, bias in ((conv1, conv1_bias), (conv2, conv2_bias)):
            inputs, convolved = maps, torch.conv2d(maps, weight, bias, 1, 1)
            maps, places = functional.max_pool2d_with_indices(convolved, [2, 2])
            stages.append((inputs, weight, convolved, places, maps.relu_()))
        flat = maps.flatten(1)
        hidden = functional.linear(flat, fc1, fc1_bias).relu_()
        logits = functional.linear(hidden, fc, fc_bias)

        loss, d_logits = loss_and_gradient(logits, labels)
        d_hidden = relu_gradient(d_logits @ fc, hidden)
        gradients = [*linear_gradients(d_hidden, flat), *linear_gradients(d_logits, hidden)]
        d_maps, halves = (d_hidden @ fc1).view(maps.shape), ([2, 2], [2, 2], [0, 0], [1, 1], False)
        for inputs, weight, convolved, places, outputs in reversed(stages):
            d_maps = relu_gradient(d_maps, outputs)
            d_maps = _aten.max_pool2d_with_indices_backward.default(
                d_maps, convolved, *halves, places
            )
            geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
            d_maps, *found = _aten.convolution_backward.default(
                d_maps, inputs, weight, [len(weight)], *geometry, [inputs is not images, True, True]
            )
            gradients[:0] = found
        return logits, loss, dict(zip(self._parameters, gradients, strict=True))


def relu_gradient(incoming: Tensor, outputs: Tensor) -> Tensor:
    """Return the gradient of a ReLU's inputs."""
    gradient: Tensor = _aten.threshold_backward.default(incoming, outputs, 0)
    return gradient


def linear_gradients(incoming: Tensor, inputs: Tensor) -> tuple[Gradient, Gradient]:
    """Return the gradients of a linear layer's weight and bias."""
    product = FactoredGradient(incoming.t(), inputs)
    is_large = incoming.shape[1] * inputs.shape[1] >= SMALLEST_FACTORED
    return product if is_large else product.to_dense(), incoming.sum(0)


def loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and its gradient with respect to `logits`."""
    logs = logits.log_softmax(1)
    batch = logs, labels, None, _MEAN, _IGNORED
    loss, count = _aten.nll_loss_forward.default(*batch)
    d_logs = _aten.nll_loss_backward.default(torch.ones_like(loss), *batch, count)
    return loss, torch._log_softmax_backward_data(d_logs, logs, 1, logs.dtype)
