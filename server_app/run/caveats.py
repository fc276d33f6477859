"""What a reader must know of a run whose clients were made up from one data set."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

INVENTED = "invented clients"
"""The topic of the finding that gives `invented_clients_note`."""


def has_invented_clients(config: Mapping[str, Any]) -> bool:
    is_dealt = config.get("partition") in ("dirichlet", "iid", "classes")
    return is_dealt and config.get("clients") != 1


def is_skewed(config: Mapping[str, Any]) -> bool:
    return has_invented_clients(config) and config["partition"] != "iid"


def invented_clients_note(config: Mapping[str, Any]) -> str:
    """Return nothing where the clients brought their own data."""
    if not has_invented_clients(config):
        return ""
    data = PurePath(config.get("dataset") or "the data").name
    opening = f"The clients are invented: {data} was dealt out to {config['clients']} of them"
    if not is_skewed(config):
        return f"{opening} evenly, so they differ less than real sites would."
    how = f"Dirichlet {config['alpha']:g}" if "alpha" in config else "a few classes each"
    return (
        f"{opening}, with labels skewed on purpose ({how}). A personal score then largely rewards "
        "knowing each client's usual label, and says little of new samples."
    )
