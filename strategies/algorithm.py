"""The two halves that an algorithm defines: a client's rule and the server's aggregator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import numpy as np

from strategies.protocol.sparse import Masked, SparseRows
from strategies.settings.training import TrainingSettings
from task.common.seeds import derive_rng
from task.common.storage import Tensor, Tensors
from task.training.plan import Fit, Plan

if TYPE_CHECKING:
    from task.training.learner import Learner

SettingsT = TypeVar("SettingsT", bound=TrainingSettings)
Upload = Mapping[str, Tensor | Masked | SparseRows]
Details = dict[str, float | list[float]]


@dataclass(frozen=True)
class Update:
    """What a client's round of training yields."""

    fit: Fit
    tensors: Upload
    scalars: dict[str, float] = field(default_factory=dict)
    """Numbers for the aggregator. With two uploads, these are the first."""
    state: Tensors | None = None
    """What the client keeps for its next round, once the server accepts this one."""
    details: Details = field(default_factory=dict)
    """Numbers for `metrics.jsonl` only."""


@dataclass(frozen=True)
class Aggregate:
    model: Tensors
    memory: Tensors = field(default_factory=dict)
    """What the server keeps for the next round."""
    details: Details = field(default_factory=dict)


@dataclass
class ClientRule(ABC, Generic[SettingsT]):
    """One client in one round, given the global `model` and its own `state` (empty at first)."""

    settings: SettingsT
    learner: Learner
    client: str
    round: int
    model: Tensors
    state: Tensors

    @abstractmethod
    def train(self) -> Update: ...

    def personal_model(self) -> Tensors | None:
        """Return the model that this client would use, or `None` for the global one."""
        return None

    def describe(self) -> str:
        """Say how the rule sees the model, or raise `RefusalError`. Called on joining."""
        return ""

    @cached_property
    def private(self) -> tuple[str, ...]:
        """The tensors that never travel. With any, the clients share no whole global model."""
        return ()

    @property
    def plan(self) -> Plan:
        return self.settings.plan(self.round, self.client)

    def rng(self, purpose: str) -> np.random.Generator:
        return derive_rng(self.settings.seed, purpose, self.round, self.client)


class Aggregator(ABC, Generic[SettingsT]):
    """Folds one round's updates, one at a time, and never changes its arguments."""

    scalars: ClassVar[tuple[str, ...]] = ()
    """The names of the numbers that each update must carry."""
    takes_masks: ClassVar[bool] = False
    takes_patches: ClassVar[bool] = False
    """Whether `add` takes an embedding as a `SparseRows`, which is faster than a whole one."""
    takes_weights: ClassVar[bool] = False
    """Whether an upload holds weights, and not changes. It only decides how they are encoded."""

    def __init__(
        self, settings: SettingsT, model: Tensors, buffers: Collection[str], memory: Tensors
    ) -> None:
        self.settings = settings
        self.model = model
        self.buffers = frozenset(buffers)
        self.memory = memory

    def check(self, scalars: Mapping[str, float], plan: Plan, steps: int) -> None:
        """Raise `ValueError` if a client that took `steps` cannot have sent `scalars`."""

    @abstractmethod
    def add(self, samples: int, tensors: Upload, scalars: Mapping[str, float]) -> None: ...

    @abstractmethod
    def finish(self) -> Aggregate:
        """Return the result. Called only if something was added."""
