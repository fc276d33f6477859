from torch import nn
from torch.nn.utils.parametrizations import weight_norm


def make(input_shape, outputs):
    return nn.Sequential(nn.Linear(input_shape[0], 4), nn.Tanh(), weight_norm(nn.Linear(4, outputs)))
