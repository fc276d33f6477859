"""What a new algorithm is made of. Unlike the rest of the API, this may change between releases."""

from novalayer.installation import check_no_clash

check_no_clash("task", "strategies")

from strategies.algorithm import Aggregate, Aggregator, ClientRule, Update, Upload  # noqa: E402
from strategies.algorithms.fedavg import FedAvgRule, MeanAggregator  # noqa: E402
from strategies.settings.schema import setting  # noqa: E402
from strategies.settings.training import TrainingSettings  # noqa: E402
from strategies.strategy import FederatedStrategy  # noqa: E402

__all__ = [
    "Aggregate",
    "Aggregator",
    "ClientRule",
    "FedAvgRule",
    "FederatedStrategy",
    "MeanAggregator",
    "TrainingSettings",
    "Update",
    "Upload",
    "setting",
]
