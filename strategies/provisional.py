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
from strategies.parts.part import Feature
from strategies.parts.weighings import BySamples
from strategies.protocol.sparse import Upload
from strategies.settings.training import TrainingSettings
from task.common import SettingsError
from task.training.optimizers import OPTIMIZERS, Sgd
from task.training.plan import Plan


class MeanAggregator(Aggregator[TrainingSettings]):
    """Each entry becomes Σ n_i y_i / Σ n_i over the clients that sent it, as in FedAvg."""

    takes_weights = takes_patches = True
    _derived_from: type | None = None

    @cached_property
    def _sums(self) -> PartsAggregator:
        parts = parts_of(self._derived_from, self.settings) if self._derived_from else Algorithm()
        return PartsAggregator(parts, self.model, self.buffers, self.memory, clients=1)

    def check(self, scalars: Mapping[str, float], plan: Plan, steps: int) -> None:
        self._sums.check(scalars, plan, steps)

    def add(self, samples: int, tensors: Upload, scalars: Mapping[str, float]) -> None:
        self._sums.add(samples, tensors, scalars)

    def finish(self) -> Aggregate:
        return self._sums.finish()


@dataclass(frozen=True)
class Derived:
    """A class attribute that is worked out from the strategy and its default parts."""

    derive: Callable[[type, Algorithm], Any]

    def __get__(self, _instance: object, strategy: type) -> Any:
        return self.derive(strategy, parts_of(strategy, TrainingSettings()))


def derive_rule(strategy: type, default: Algorithm) -> type:
    def train(rule: Any) -> Any:
        return parts_of(strategy, rule.settings).encode(base.train(rule), rule)

    base = default.client_rule
    return type(base.__name__, (base,), {"train": train}) if default.encodings else base


def derive_aggregator(strategy: type, default: Algorithm) -> type:
    sample = PartsAggregator(default, {}, (), {}, clients=1)
    flags = {n: v for n, v in vars(sample).items() if n.startswith(("takes_", "scalars"))}
    return type("Aggregator", (MeanAggregator,), {"_derived_from": strategy, **flags})


def declared(strategy: object, name: str) -> Any:
    """Return what a strategy or its class has set the attribute to, or `None`."""
    is_derived = isinstance(inspect.getattr_static(strategy, name), Derived)
    return None if is_derived else getattr(strategy, name)


def parts_of(strategy: Any, settings: TrainingSettings) -> Algorithm:
    """Call `parts`. Settings of another type than it was written for get defaults for the rest."""
    expected = next(base for base in strategy.__mro__ if "parts" in vars(base)).settings_type
    fitting = settings if isinstance(settings, expected) else expected.model_construct()
    algorithm: Algorithm = strategy.parts(fitting.model_copy(update=dict(settings)))
    return algorithm


def algorithm_of(strategy: type, settings: TrainingSettings, at_client: bool = False) -> Algorithm:
    """Return the parts, with the strategy's own `two_uploads` and `rule_type` applied."""
    algorithm = _with_optimizer(parts_of(strategy, settings), settings.optimizer)
    two_uploads, rule_type = declared(strategy, "two_uploads"), declared(strategy, "rule_type")
    if two_uploads is not None:
        exchanges = [TrainAndHold(), SecondUpload()] if two_uploads else [Train()]
        algorithm = replace(algorithm, exchanges=exchanges)
    if rule_type is not None and at_client:  # Such a rule encodes its update itself.
        return replace(algorithm, client_rule=rule_type, encodings=(), weighing=BySamples())
    return algorithm


def _with_optimizer(algorithm: Algorithm, name: str) -> Algorithm:
    if name == "sgd":
        return algorithm
    if algorithm.optimizer is not Sgd:
        raise SettingsError(f"optimizer cannot be {name}: this algorithm has one of its own.")
    if Feature.SGD in algorithm.weighing.needs:
        raise SettingsError(
            f"optimizer cannot be {name}: FedNova's a_i is derived for SGD, whose update is a "
            "weighted sum of gradients. Use sgd, with momentum if you like, or another algorithm."
        )
    return replace(algorithm, optimizer=OPTIMIZERS[name])
