"""Several metrics' states by name: their sum, their form as one vector, and what they give."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, TypeAdapter

from task.common import Tensor, Tensors
from task.metrics.base import Metric, Metrics, PredictionMetric, Shapes, require
from task.metrics.classification import Classification, Name
from task.metrics.mean import Mean, Total
from task.metrics.regression import Regression
from task.metrics.survival import Concordance

MOST_ENTRIES = 1 << 19
MOST_OWN_METRICS = 64
LOSS, ACCURACY, OBJECTIVE, OWN = "loss", "accuracy", "objective", "own/"
"""The states of one model are named MODEL/loss and so on, and a task's own MODEL/own/NAME."""

_AnyMetric = Annotated[
    Mean | Classification | Regression | Concordance, Field(discriminator="kind")
]
_FORM: TypeAdapter[dict[str, Any]] = TypeAdapter(
    Annotated[dict[Name, _AnyMetric], Field(max_length=4 * MOST_OWN_METRICS)]
)
_MEAN = Mean()


class Summary(NamedTuple):
    """One model's scores. Each is `None` or empty if some client has no finite value for it."""

    loss: float | None = None
    accuracy: float | None = None
    metrics: Metrics = {}  # noqa: RUF012 - It is never changed.
    counts: dict[str, int] = {}  # noqa: RUF012
    """For a mean that is defined for only some of the rows, their number."""


@dataclass
class MetricStates:
    states: dict[str, tuple[Metric, Tensors]] = field(default_factory=dict)

    def put(self, name: str, metric: Metric, state: Tensors) -> None:
        """Keep the arrays of `state` that `metric` has."""
        self.states[name] = metric, {key: state[key] for key in metric.shapes()}

    def put_mean(self, name: str, total: Total) -> None:
        self.states[name] = _MEAN, _MEAN.state(total)

    def add(self, other: "MetricStates") -> None:
        """Add `other` to these states. One whose metric differs is left out, and so is missed."""
        for name, (metric, state) in other.states.items():
            if name not in self.states:
                self.states[name] = metric, {key: array.copy() for key, array in state.items()}
            elif self.states[name][0] == metric:
                for key, array in self.states[name][1].items():
                    np.add(array, state[key], out=array)

    def to_vector(self) -> tuple[Tensor, str]:
        """Return all the entries, and the form that says what they are."""
        # Clients may add their models in any order. A model's metrics keep theirs.
        ordered = sorted(self.states.items(), key=lambda item: item[0].partition("/")[0])
        arrays = [state[key] for _, (metric, state) in ordered for key in metric.shapes()]
        metrics = {name: metric for name, (metric, _) in ordered}
        return np.concatenate(arrays, axis=None), _FORM.dump_json(metrics).decode()

    @classmethod
    def from_vector(cls, vector: Tensor, form: str) -> Self:
        """Read a client's vector or a sum of them. Raises `ValueError` if it cannot be one."""
        require(len(vector) == vector_length(form), "its length does not fit its form")
        read, start = cls(), 0
        for name, (metric, shapes) in _parse(form).items():
            state = {}
            for key, shape in shapes.items():
                state[key] = vector[start : start + math.prod(shape)].reshape(shape)
                start += state[key].size
            read.states[name] = metric, state
        read.check()
        return read

    def check(self) -> None:
        """Raise `ValueError` unless some samples could have these states."""
        for metric, state in self.states.values():
            metric.check(state)

    def total(self, name: str) -> Total:
        metric, state = self.states.get(name, (None, {}))
        return metric.total(state) if isinstance(metric, Mean) else Total(0.0, 0, 0)

    def objective(self, name: str, model: str) -> tuple[PredictionMetric, Tensors] | None:
        """Return the state with this name, if it covers all the rows that `model` was scored on."""
        metric, state = self.states.get(name, (None, {}))
        if not isinstance(metric, PredictionMetric):
            return None
        rows = self.total(f"{model}/{LOSS}").rows
        return (metric, state) if rows and state["rows"][0] == rows else None

    def summary(self, model: str, *, pooled: bool = False) -> Summary:
        """Return the scores of `model`, with AUC and R² within clients unless they are `pooled`."""
        metrics: Metrics = {}
        if found := self.objective(f"{model}/{OBJECTIVE}", model):
            metric, state = found
            metrics = metric.values(state) | (metric.pooled_values(state) if pooled else {})
        loss, accuracy = (self.total(f"{model}/{name}") for name in (LOSS, ACCURACY))
        prefix = f"{model}/{OWN}"
        names = [name for name in self.states if name.startswith(prefix)][:MOST_OWN_METRICS]
        own = {name.removeprefix(prefix): self.total(name) for name in names}
        metrics |= {name: total.mean if total.defined else None for name, total in own.items()}
        means = {ACCURACY: accuracy} | own
        return Summary(
            loss=loss.mean if 0 < loss.defined == loss.rows else None,
            accuracy=accuracy.mean if 0 <= accuracy.mean <= 1 else None,
            metrics=metrics,
            counts={name: t.defined for name, t in means.items() if t.defined < t.rows},
        )

    def plots(self, model: str) -> dict[str, Any] | None:
        found = self.objective(f"{model}/{OBJECTIVE}", model)
        return found[0].plots(found[1]) if found and found[0].plotted else None


def vector_length(form: str) -> int:
    """Raises `ValueError` if `form` is no form of states, or describes too many entries."""
    length = sum(math.prod(s) for _, shapes in _parse(form).values() for s in shapes.values())
    require(length <= MOST_ENTRIES, "it has too many entries")
    return length


@lru_cache(maxsize=8)
def _parse(form: str) -> dict[str, tuple[Metric, Shapes]]:
    """All the clients of a round send one of a few forms."""
    return {name: (metric, metric.shapes()) for name, metric in _FORM.validate_json(form).items()}
