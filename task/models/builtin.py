"""The built-in models. Each is a `factory(input_shape, num_classes)`, as a user's model is."""

import math
from typing import cast

import torch
from torch import nn
from torch.nn import functional

from task.common import SettingsError
from task.data.schema.tokens import VOCABULARY
from task.models.from_monai import volume_resnet


class Cnn(nn.Module):
    """The four-layer CNN of FedAvg's and FLAYER's papers.

    `conv1` (5x5, 32 filters) and `conv2` (5x5, 64) each have ReLU and 2x2 max-pooling. Then come
    `fc1` (512 units) with ReLU, and `fc`. Images under 16 pixels get padded 3x3 kernels.
    """

    def __init__(self, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        channels, height, width = _image_shape("cnn", input_shape, smallest=4)
        kernel, padding = (3, 1) if min(height, width) < 16 else (5, 0)
        for _ in range(2):
            height, width = ((side + 2 * padding - kernel + 1) // 2 for side in (height, width))
        self.conv1 = nn.Conv2d(channels, 32, kernel, padding=padding)
        self.conv2 = nn.Conv2d(32, 64, kernel, padding=padding)
        self.fc1 = nn.Linear(64 * height * width, 512)
        self.fc = nn.Linear(512, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the logits."""
        return cast(torch.Tensor, self.fc(self.before_head(images)))

    def before_head(self, images: torch.Tensor) -> torch.Tensor:
        """Return the features that the last layer takes."""
        # Pooling before ReLU gives the same values for a quarter of ReLU's work.
        hidden = functional.max_pool2d(self.conv1(images), 2).relu()
        hidden = functional.max_pool2d(self.conv2(hidden), 2).relu()
        return cast(torch.Tensor, self.fc1(hidden.flatten(1)).relu())


def cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build the `Cnn` for images, or a small ResNet for volumes."""
    if len(input_shape) == 4:
        return volume_resnet(input_shape, num_classes)
    return _channels_last(Cnn(input_shape, num_classes))


def resnet18(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build torchvision's ResNet-18 from scratch, with the images' number of input channels."""
    import torchvision  # Slow to import, and only this model needs it.

    channels, _, _ = _image_shape("resnet18", input_shape, smallest=1)
    model: nn.Module = torchvision.models.resnet18(num_classes=num_classes)
    if channels != 3:
        stem = nn.Conv2d(channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.conv1 = stem
    return _channels_last(model)


def vgg11(input_shape: tuple[int, ...], num_classes: int, *, units: int = 512) -> nn.Module:
    """Build VGG-11 without BatchNorm, for images of 32x32 or more.

    After `conv1` to `conv8` come `fc1` and `fc2`, each after dropout, and `fc`. The first two have
    512 `units`, as is usual for CIFAR. With fewer, the convolutions are narrower in proportion.
    """
    channels, height, width = _image_shape("vgg11", input_shape, smallest=32)
    model = nn.Sequential()
    for number, divisor in enumerate((8, 4, 2, 2, 1, 1, 1, 1), start=1):
        size = units // divisor
        convolution = nn.Conv2d(channels, size, kernel_size=3, padding=1)
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
        nn.init.zeros_(cast(torch.Tensor, convolution.bias))
        model.add_module(f"conv{number}", convolution)
        if number in (1, 2, 4, 6, 8):
            model.add_module(f"pool{number}", nn.MaxPool2d(2))
        model.add_module(f"relu{number}", nn.ReLU())
        channels = size
    model.add_module("flatten", nn.Flatten())
    for number, inputs in enumerate((units * (height // 32) * (width // 32), units), start=1):
        model.add_module(f"dropout{number}", nn.Dropout())
        model.add_module(f"fc{number}", nn.Linear(inputs, units))
        model.add_module(f"fc{number}_relu", nn.ReLU())
    model.add_module("fc", nn.Linear(units, num_classes))
    return _channels_last(model)


def linear(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build one layer, `fc`, from zero: logistic, linear or Cox regression, by the objective."""
    model = nn.Sequential()
    model.flatten = nn.Flatten()
    model.fc = nn.Linear(math.prod(input_shape), num_classes)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build a perceptron: `fc1` (128 units) and `fc2` (64), each with ReLU, and then `fc`."""
    model = nn.Sequential()
    model.flatten = nn.Flatten()
    model.fc1 = nn.Linear(math.prod(input_shape), 128)
    model.relu1 = nn.ReLU()
    model.fc2 = nn.Linear(128, 64)
    model.relu2 = nn.ReLU()
    model.fc = nn.Linear(64, num_classes)
    return model


def fasttext(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Build fastText: the mean `embedding` (32 wide) of the real tokens, `fc1` (32), and `fc`."""
    model = nn.Sequential()
    # Sparse gradients let a step touch only the rows of its own words.
    model.embedding = nn.EmbeddingBag(VOCABULARY, 32, mode="mean", padding_idx=0, sparse=True)
    model.embedding.weight.detach().mul_(0.3)  # At torch's own scale, it learns half as fast.
    model.fc1 = nn.Linear(32, 32)
    model.fc = nn.Linear(32, num_classes)
    return model


def _image_shape(model: str, shape: tuple[int, ...], smallest: int) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < smallest:
        wanted = f"images of at least {smallest}x{smallest} pixels"
        raise SettingsError(f"model {model} takes {wanted}, but each sample has the shape {shape}.")
    return shape


def _channels_last(model: nn.Module) -> nn.Module:
    """Store the kernels in the order that the CPU's convolutions are fastest with."""
    return model.to(memory_format=torch.channels_last)
