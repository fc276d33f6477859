"""Maps a strategy's `rule_type`, `aggregator_type` and `two_uploads` to parts, and back.

A strategy that sets one of the three overrides those parts. On any other they are derived, so
that it can be extended in the same way.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from strategies.aggregator import Aggregate, Aggregator, PartsAggregator
from strategies.algorithm import Algorithm
from strategies.parts.exchanges import SecondUpload, Train, TrainAndHold
from strategies.protocol.sparse import Upload
from strategies.settings.training import TrainingSettings
from task.training.plan import Plan

PartsOf = Callable[[TrainingSettings | None], Algorithm]


class MeanAggregator(Aggregator[TrainingSettings]):
    """Each entry becomes Σ n_i y_i / Σ n_i over the clients that sent it, as in FedAvg."""

    takes_weights = takes_patches = True
    _parts_of: PartsOf = staticmethod(lambda _settings: Algorithm())

    @cached_property
    def _sums(self) -> PartsAggregator:
        parts = self._parts_of(self.settings)
        return PartsAggregator(parts, self.model, self.buffers, self.memory, clients=1)

    def check(self, scalars: Mapping[str, float], plan: Plan, steps: int) -> None:
        self._sums.check(scalars, plan, steps)

    def add(self, samples: int, tensors: Upload, scalars: Mapping[str, float]) -> None:
        self._sums.add(samples, tensors, scalars)

    def finish(self) -> Aggregate:
        return self._sums.finish()


@dataclass(frozen=True)
class Derived:
    """A class attribute that is worked out from the strategy's parts."""

    derive: Callable[[PartsOf], Any]

    def __get__(self, _instance: object, strategy: Any) -> Any:
        def parts_of(settings: TrainingSettings | None) -> Any:
            fits = isinstance(settings, strategy.settings_type)
            return strategy.parts(settings if fits else strategy.settings_type.parse({}))

        return self.derive(parts_of)


def derive_rule(parts_of: PartsOf) -> type:
    base = parts_of(None).client_rule

    def train(rule: Any) -> Any:
        return parts_of(rule.settings).encode(base.train(rule), rule)

    return type(base.__name__, (base,), {"train": train}) if parts_of(None).encodings else base


def derive_aggregator(parts_of: PartsOf) -> type:
    sample = PartsAggregator(parts_of(None), {}, (), {}, clients=1)
    flags = {n: v for n, v in vars(sample).items() if n.startswith(("takes_", "scalars"))}
    return type("Aggregator", (MeanAggregator,), {"_parts_of": staticmethod(parts_of), **flags})


def declared(strategy: type, name: str) -> Any:
    """Return what a subclass has set the attribute to, or `None`."""
    is_derived = isinstance(inspect.getattr_static(strategy, name), Derived)
    return None if is_derived else getattr(strategy, name)


def overridden(algorithm: Algorithm, strategy: type, *, at_client: bool = False) -> Algorithm:
    """Apply the strategy's own `two_uploads` and `rule_type`. Such a rule encodes for itself."""
    two_uploads, rule_type = declared(strategy, "two_uploads"), declared(strategy, "rule_type")
    if two_uploads is not None:
        exchanges = [TrainAndHold(), SecondUpload()] if two_uploads else [Train()]
        algorithm = replace(algorithm, exchanges=exchanges)
    if rule_type is not None and at_client:
        return replace(
            algorithm, client_rule=rule_type, encodings=(), weighing=Algorithm().weighing
        )
    return algorithm
