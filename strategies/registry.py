"""The algorithms that have a name."""

from strategies.base import FederatedStrategy
from strategies.ditto import Ditto
from strategies.fedavg import FedAvg
from strategies.fedavg_ft import FedAvgFT
from strategies.fednova import FedNova
from strategies.fedper import FedPer
from strategies.fedprox import FedProx
from strategies.flayer import FLAYER
from strategies.local import Local
from task.errors import SettingsError, nearest
from task.plugins import is_reference, load_reference

_REGISTERED: tuple[type[FederatedStrategy], ...] = (
    FedNova,
    FLAYER,
    FedAvg,
    FedProx,
    FedAvgFT,
    FedPer,
    Ditto,
    Local,
)

ALGORITHMS = {algorithm.name: algorithm for algorithm in _REGISTERED}


def find_algorithm(name: str) -> type[FederatedStrategy]:
    """Return a registered algorithm, or the user's own `module:Class` or `file.py:Class`."""
    if is_reference(name):
        own = load_reference(name)
        parts = ("rule_type", "aggregator_type")
        if not (
            isinstance(own, type)
            and issubclass(own, FederatedStrategy)
            and all(hasattr(own, part) for part in parts)
        ):
            raise SettingsError(
                f"{name} must be a subclass of FederatedStrategy with a {' and an '.join(parts)}."
            )
        return own
    if name not in ALGORITHMS:
        raise SettingsError(
            f"algorithm must be one of {', '.join(ALGORITHMS)}, or file.py:Class; got {name!r}."
            + nearest(name, ALGORITHMS)
        )
    return ALGORITHMS[name]
