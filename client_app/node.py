"""What the handlers need to know about the node that they run on."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from flwr.app import Context, Message

from task.common import RefusalError
from task.common.names import NAME_PATTERN
from task.task import Task


class Node(ABC):
    default_state_dir: str | Path | None = None
    default_device = "auto"
    threads: int | None = None

    def __init__(self, message: Message, context: Context, simulated: bool) -> None:
        self.message, self.context, self.simulated = message, context, simulated
        self.config = context.node_config
        name = self.config.get("name", self.config.get("partition-id"))
        if name is None or not re.fullmatch(NAME_PATTERN, str(name)):
            raise RefusalError(
                "its --node-config needs a name or a partition-id, made of letters, digits, "
                ". _ and -"
            )
        self.name = self.client = str(name)
        self.device = str(self.config.get("device", self.default_device))

    @abstractmethod
    def load_task(self) -> Task: ...

    def identity(self) -> dict[str, Any]:
        size = self.config.get("num-partitions")
        known = {"name": self.name, "simulated": self.simulated}
        return known | {"federation_size": None if size is None else int(size)}

    def folder(self, run: str) -> Path:
        """Return this client's folder for the run with this id."""
        home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "novalayer"
        root = self.config.get("state-dir") or self.default_state_dir or home
        return Path(str(root)).expanduser() / run / self.client

    def label_counts(self, task: Task) -> tuple[int, ...] | None:
        """Given only where the counts may leave the node."""
        return None

    def finish(self) -> dict[str, Any]:
        """Tidy up after a run, and return what a site stores in order to rebuild the model."""
        return {}
