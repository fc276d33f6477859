"""The model, and each client's data: three clusters, which every client sees from its own angle."""

import numpy as np
from torch import nn

from novalayer import Task


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)
    )


def make_task(client: int) -> Task:
    rng = np.random.default_rng(client)
    labels = rng.integers(3, size=200)
    angles = 2 * np.pi * labels / 3 + 0.2 * client
    inputs = 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1) + rng.normal(0, 0.4, (200, 2))
    return Task(make_model, train=(inputs[:150], labels[:150]), test=(inputs[150:], labels[150:]))
