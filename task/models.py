"""The built-in models. Each is a `factory(input_shape, num_classes)`."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from task.errors import SettingsError, nearest

ModelFactory = Callable[[tuple[int, ...], int], nn.Module]


class Cnn(nn.Module):
    """The four-layer CNN of FedAvg's and FLAYER's papers."""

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
        # Pooling before ReLU gives the same values for a quarter of ReLU's work.
        hidden = functional.max_pool2d(self.conv1(images), 2).relu()
        hidden = functional.max_pool2d(self.conv2(hidden), 2).relu()
        logits: torch.Tensor = self.fc(self.fc1(hidden.flatten(1)).relu())
        return logits


def cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return _channels_last(Cnn(input_shape, num_classes))


def resnet18(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """torchvision's ResNet-18 from scratch, with as many input channels as the images have."""
    import torchvision  # Slow to import, and only this model needs it.

    channels, _, _ = _image_shape("resnet18", input_shape, smallest=1)
    model: nn.Module = torchvision.models.resnet18(num_classes=num_classes)
    if channels != 3:
        stem = nn.Conv2d(channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.conv1 = stem
    return model


MODELS: dict[str, ModelFactory] = {"cnn": cnn, "resnet18": resnet18}


def find_model(name: str) -> ModelFactory:
    if name not in MODELS:
        known = ", ".join(MODELS)
        raise SettingsError(f"model must be one of {known}; got {name!r}.{nearest(name, MODELS)}")
    return MODELS[name]


def _image_shape(model: str, shape: tuple[int, ...], smallest: int) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < smallest:
        raise SettingsError(
            f"model {model} takes images of at least {smallest}x{smallest} pixels, "
            f"but each sample has the shape {shape}."
        )
    return shape


def _channels_last(model: nn.Module) -> nn.Module:
    """Store the kernels in the order that the CPU's convolutions are fastest with."""
    model.to(memory_format=torch.channels_last)
    return model
