"""The algorithms that have a name."""

from strategies.base import FederatedStrategy
from strategies.fedavg import FedAvg
from strategies.fednova import FedNova
from strategies.flayer import FLAYER
from task.errors import SettingsError, nearest

_REGISTERED: tuple[type[FederatedStrategy], ...] = (
    FedNova,
    FLAYER,
    FedAvg,
)

ALGORITHMS = {algorithm.name: algorithm for algorithm in _REGISTERED}


def find_algorithm(name: str) -> type[FederatedStrategy]:
    if name not in ALGORITHMS:
        raise SettingsError(
            f"algorithm must be one of {', '.join(ALGORITHMS)}; got {name!r}."
            + nearest(name, ALGORITHMS)
        )
    return ALGORITHMS[name]
