"""The peers' CNN as a user's own file: a class that novalayer knows nothing of."""

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(input_shape[0], 32, 5)
        self.second = nn.Conv2d(32, 64, 5)
        self.hidden = nn.Linear(1024, 512)
        self.output = nn.Linear(512, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        x = functional.max_pool2d(functional.relu(self.second(x)), 2)
        return self.output(functional.relu(self.hidden(x.view(-1, 1024))))
