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
from strategies.parts.weighings import BySamples
from strategies.protocol.sparse import Upload
from strategies.settings.parts import ALL_PARTS
from strategies.settings.training import SecondUploadSettings, TrainingSettings
from strategies.swaps import with_chosen_parts
from task.common import SettingsError
from task.training.plan import Plan


class MeanAggregator(Aggregator[TrainingSettings]):
    """Each entry becomes Σ n_i y_i / Σ n_i over the clients that sent it, as in FedAvg."""

    takes_weights = takes_patches = True
    _derived_from: type | None = None

    @cached_property
    def _sums(self) -> PartsAggregator:
        parts = parts_of(self._derived_from, self.settings) if self._derived_from else Algorithm()
        plain = (*self.buffers, *self._only_averaged)
        return PartsAggregator(parts, self.model, plain, self.memory, self._all_clients)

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
    algorithm = with_chosen_parts(parts_of(strategy, settings), settings)
    two_uploads, rule_type = declared(strategy, "two_uploads"), declared(strategy, "rule_type")
    own_aggregator = declared(strategy, "aggregator_type")
    if rule_type is not None:
        _refuse_swaps(settings, "rule_type", ("top-k", "combine", "dp-epsilon"))
    if own_aggregator is not None:
        # The aggregators that FedNova's subclasses write have always read server-momentum.
        reads = ("server-momentum",) if isinstance(settings, SecondUploadSettings) else ()
        _refuse_swaps(settings, "aggregator_type", tuple(n for n in ALL_PARTS if n not in reads))
    if two_uploads is not None and not settings.sums_securely:
        exchanges = [TrainAndHold(), SecondUpload()] if two_uploads else [Train()]
        algorithm = replace(algorithm, exchanges=exchanges)
    if rule_type is not None and at_client:  # Such a rule encodes its update itself.
        return replace(algorithm, client_rule=rule_type, encodings=(), weighing=BySamples())
    return algorithm


def _refuse_swaps(settings: TrainingSettings, attribute: str, names: tuple[str, ...]) -> None:
    """A whole class stands in for the parts that these settings would swap."""
    usual = TrainingSettings.model_construct()
    for name in names:
        if settings.part_choice(name) != usual.part_choice(name):
            raise SettingsError(f"{name} cannot be used: this algorithm sets {attribute}.")
