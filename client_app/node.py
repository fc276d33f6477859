"""What the handlers need to know about the node that they run on."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Context

from task.common.errors import RefusalError
from task.common.names import NAME_PATTERN
from task.task import Task


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    client: str
    simulated: bool
    federation_size: int | None
    folder: Callable[[str], Path]
    """Maps a run's id to this client's folder for it."""
    load_task: Callable[[], Task]
    device: str = "auto"
    threads: int | None = None
    count_labels: Callable[[Task], tuple[int, ...]] | None = None
    """Given only where the counts may leave the node."""
    model_info: dict[str, Any] = field(default_factory=dict)
    """What a site stores beside the final model, in order to rebuild it."""
    tidy_up: Callable[[], None] | None = None
    """Called when the run has ended."""


def node_name(context: Context) -> str:
    name = context.node_config.get("name", context.node_config.get("partition-id"))
    if name is None or not re.fullmatch(NAME_PATTERN, str(name)):
        raise RefusalError(
            "its --node-config needs a name or a partition-id, made of letters, digits, . _ and -"
        )
    return str(name)


def federation_size(context: Context) -> int | None:
    size = context.node_config.get("num-partitions")
    return None if size is None else int(size)


def state_root(context: Context, default: str | Path | None = None) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "novalayer"
    return Path(str(context.node_config.get("state-dir") or default or home)).expanduser()
