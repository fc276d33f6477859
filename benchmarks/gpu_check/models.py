"""The models of the check, and random samples in the shapes of CIFAR-10 and AG News."""

from collections import OrderedDict
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

from task.common import Tensor, derive_rng
from task.data.schema.tokens import VOCABULARY
from task.models import ModelFactory, find_model

_IMAGE, _TOKENS, _CLASSES = (3, 32, 32), (64,), 10


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, width, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(width))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu_()))
        return hidden.add_(self.downsample(images)).relu_()


def resnet(
    shape: tuple[int, ...], classes: int, widths: tuple[int, ...] = (64, 128, 256, 512)
) -> nn.Module:
    """Build a ResNet without torchvision. With the default widths, it is that ResNet-18."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(shape[0], widths[0], 7, stride=2, padding=3, bias=False),
        bn1=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    for i, width in enumerate(widths):
        first = _Block(widths[max(i - 1, 0)], width)
        layers[f"layer{i + 1}"] = nn.Sequential(first, _Block(width, width))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    model = nn.Sequential(layers | {"fc": nn.Linear(widths[-1], classes)})
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return model.to(memory_format=torch.channels_last)


def batchnorm(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build a ResNet that is small enough to try every algorithm on."""
    return resnet(shape, classes, widths=(8,))


MODELS: dict[str, ModelFactory] = {
    "cnn": find_model("cnn"),
    "batchnorm": batchnorm,
    "fasttext": find_model("fasttext"),
    "resnet18": find_model("resnet18") if find_spec("torchvision") else resnet,
    "vgg11": find_model("vgg11"),
}


def build(model: str) -> nn.Module:
    """Build the model of this name, for ten classes."""
    return MODELS[model](_TOKENS if model == "fasttext" else _IMAGE, _CLASSES)


def samples(model: str, count: int, purpose: str) -> tuple[Tensor, Tensor]:
    """Return random inputs and labels for a model."""
    rng = derive_rng(0, purpose)
    labels = rng.integers(_CLASSES, size=count)
    if model != "fasttext":
        return rng.random((count, *_IMAGE), np.float32) * 2 - 1, labels
    # As in real texts, some words repeat, and the rest of each row is padding.
    tokens = rng.zipf(1.2, (count, *_TOKENS)) % VOCABULARY
    return tokens * (np.arange(*_TOKENS) < rng.integers(1, *_TOKENS, (count, 1))), labels
