"""An algorithm as a closed pair of a client rule and an aggregator. Prefer `novalayer.parts`."""

from novalayer.parts import ClientRule, FederatedStrategy, TrainingSettings, Update, setting
from novalayer.parts import LocalTraining as FedAvgRule
from strategies.aggregator import Aggregate, Aggregator
from strategies.protocol.sparse import Upload
from strategies.provisional import MeanAggregator

__all__ = ["ClientRule", "FedAvgRule", "FederatedStrategy", "TrainingSettings", "Update", "setting"]
__all__ += ["Aggregate", "Aggregator", "MeanAggregator", "Upload"]
