import numpy as np
from torch import nn

from novalayer import FedAvg, Task
from tests.support.toys import train


def test_running_means_are_weighted_by_sample_count(tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))

    tasks = [
        Task(model, (np.full((count, 1), value), np.zeros(count, np.int64)))
        for count, value in ((1, 0.0), (3, 4.0))
    ]
    assert train(FedAvg(), tasks, tmp_path, 1).model["0.running_mean"].tolist() == [3.0]
