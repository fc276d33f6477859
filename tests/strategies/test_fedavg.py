import numpy as np
from torch import nn

from novalayer import FedAvg, Task
from novalayer.provisional import Aggregate, Aggregator
from tests.support.toys import train


def test_running_means_are_weighted_by_sample_count(tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))

    tasks = [
        Task(model, (np.full((count, 1), value), np.zeros(count, np.int64)))
        for count, value in ((1, 0.0), (3, 4.0))
    ]
    assert train(FedAvg(), tasks, tmp_path, 1).model["0.running_mean"].tolist() == [3.0]


def test_an_aggregator_of_ones_own_gets_whole_tensors_from_stock_clients(tmp_path):
    class Last(Aggregator):
        def add(self, samples, tensors, scalars):
            self.last = dict(tensors)

        def finish(self):
            return Aggregate(self.last)

    class Own(FedAvg):
        aggregator_type = Last

    tasks = [Task(lambda: nn.EmbeddingBag(5000, 3), (np.array([[1, 2], [3, 4]]), np.arange(2)))]
    own, stock = (train(algorithm(), tasks, tmp_path).model for algorithm in (Own, FedAvg))
    np.testing.assert_allclose(own["weight"], stock["weight"], atol=1e-7)
