from novalayer.provisional import FedAvgRule, FederatedStrategy, MeanAggregator


class Plain(FederatedStrategy):
    rule_type = FedAvgRule
    aggregator_type = MeanAggregator
