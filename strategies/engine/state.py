"""Everything that the server knows between two rounds. All of it is data."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from flwr.app import MetricRecord
from pydantic import BaseModel, Field

from strategies.protocol.messages import Details
from task.common import Tensors

SCORES = ("global_accuracy", "personal_accuracy", "global_loss", "personal_loss")

Metrics = dict[str, float | None]


class RoundMetrics(BaseModel):
    """One line of `metrics.jsonl`."""

    round: int
    global_accuracy: float | None = None
    personal_accuracy: float | None = None
    global_loss: float | None = None
    personal_loss: float | None = None
    global_metrics: Metrics | None = None
    personal_metrics: Metrics | None = None
    train_loss: float | None = None
    lr: float
    selected: list[str] = []
    aggregated: list[str] = []
    dropped: dict[str, str] = {}
    skipped: str | None = None
    evaluated: list[str] = []
    not_evaluated: dict[str, str] = {}
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0
    server: Details = {}
    clients: dict[str, dict[str, Any]] = {}

    def of_training(self) -> MetricRecord:
        values = self.model_dump(
            include={"train_loss", "bytes_up", "bytes_down"}, exclude_none=True
        )
        counts = {"aggregated": len(self.aggregated), "dropped": len(self.dropped)}
        return MetricRecord(values | counts | self.server)

    def of_evaluation(self) -> MetricRecord:
        return MetricRecord(self.model_dump(include=set(SCORES), exclude_none=True))

    def summary(self, rounds: int) -> str:
        parts = [f"round {self.round:>{len(str(rounds))}}/{rounds}"]
        for name in ("train_loss", "global_accuracy", "personal_accuracy"):
            if getattr(self, name) is not None:
                label = name.removeprefix("train_").replace("_", " ")
                parts.append(f"{label} {getattr(self, name):.4f}")
        parts += [f"{len(self.dropped)} dropped"] if self.dropped else []
        return "  ".join([*parts, *(["skipped"] if self.skipped else []), f"{self.seconds:.1f} s"])


class ClientFacts(BaseModel):
    name: str
    samples: int
    test_samples: int
    label_counts: tuple[int, ...] | None = None


class ClientRecord(ClientFacts):
    version: str | None = None
    """The stored state that counts."""
    previous_version: str | None = None
    """Kept as well, for a resume from the checkpoint before the last."""
    times_selected: int = 0
    last_loss: float | None = None
    bad_link: bool = False


class Progress(BaseModel):
    run: str = Field(default_factory=lambda: secrets.token_hex(8))
    round: int = 0
    rounds_aggregated: int = 0
    clients: dict[str, ClientRecord] = {}
    has_global_model: bool = True
    """False if the clients keep part of the model to themselves."""
    without_final_model: list[str] = []
    """The clients that missed the last exchange. A resume repeats it for them."""
    pending: RoundMetrics | None = None
    """The last round's row, which is scored during the next exchange."""


@dataclass
class ServerState:
    model: Tensors
    memory: Tensors = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    auxiliary: Tensors = field(default_factory=dict)


def id_order(client: str) -> tuple[bool, int, str]:
    """Sort numbers by value, and before names."""
    return (not client.isdigit(), int(client) if client.isdigit() else 0, client)
