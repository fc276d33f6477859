"""A model of your own: any function from (input shape, number of classes) to an nn.Module.

novalayer run --model examples/own_model.py:make_model
"""

from torch import nn


def make_model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 16, kernel_size=3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(16 * (height // 2) * (width // 2), num_classes),
    )
