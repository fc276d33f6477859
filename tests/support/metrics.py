"""Metric states of plain arrays, as a client would make and send them."""

from strategies.protocol.scores import SparseStates
from task.metrics.mean import Total
from task.metrics.states import MetricStates
from task.training.plan import Score


def states_of(objective, outputs, targets, people=None, **detail):
    """The states are named after the model `model`."""
    metric, loss = objective.metric_for(outputs, targets), Total(0.0, len(targets), len(targets))
    score = Score(0.0, None, {"loss": loss}, metric and (metric, outputs, targets))
    return score.states("model", people, **detail)


def sent(states):
    return SparseStates.model_validate_json(SparseStates.of(states).model_dump_json()).read()


def added(each):
    total = MetricStates()
    for states in each:
        total.add(sent(states))
    return total
