"""Pooled training."""

from strategies.settings.training import MomentumSettings
from strategies.strategy import FederatedStrategy

_ABOUT_MANY = (
    *("fraction", "clients-per-round", "selection", "min-clients", "availability"),
    *("drop-broadcast", "drop-upload", "burst-start", "burst-end", "burst-drop"),
)


class PooledSettings(MomentumSettings):
    def unused(self) -> dict[str, str]:
        return super().unused() | dict.fromkeys(_ABOUT_MANY, "pooled trains in one place")


class Pooled(FederatedStrategy):
    """One model trains on all the clients' samples together, and every client scores it.

    It shows what sharing the data itself would give, and so exists only in a simulation.
    """

    name = "pooled"
    settings_type = PooledSettings
    pools_data = True
