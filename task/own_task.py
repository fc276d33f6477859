"""The public `FederatedTask`, which the setting `task` names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

import numpy as np
from pydantic import TypeAdapter

from task.common import DataError, SettingsError, write_atomically
from task.common.plugins import describe_error, load_reference
from task.data.spec import Column, DataSpec, FrozenModel, ObjectiveName
from task.data.splits import own_split
from task.objectives import Measure
from task.objectives.catalog import objective_for
from task.objectives.classes import cross_entropy, top1_correct
from task.task import OwnMetrics, Task, check_directions, is_dataset, subset

if TYPE_CHECKING:
    import torch


class Client(FrozenModel):
    """Whose samples a `FederatedTask` is asked for.

    Attributes:
        id: The client's id, or the site's name.
        data: The site's data, or what the setting `dataset` names. `None` if nothing is named.
        index: Which share of `data` is this client's, from 0.
        count: How many clients share `data`. A site or a natural client has its own, so 1.
        seed: The run's seed.
    """

    id: str
    data: Path | None = None
    index: int = 0
    count: int = 1
    seed: int = 0


_CLIENTS, _LIST = "clients.json", TypeAdapter(list[Client])


@dataclass(frozen=True, eq=False)
class FederatedTask:
    """Any PyTorch task: a model for all clients, and a way to each one's `Dataset`s.

    Attributes:
        model: Builds the model, without any data.
        data: Maps a `Client` to its `Dataset`, of which `test-fraction` is held out, or to a pair
            of `Dataset`s for training and testing. A list of samples will do for either. It is
            called for every message, so it should only list the samples.
        objective, loss, score, metrics, higher_is_better, collate: As in `Task`. With neither
            `objective` nor `loss`, it is `classes`. FLAYER needs an objective or a score.
        classes: The names of the classes or labels, for the report.
    """

    model: Callable[[], torch.nn.Module]
    data: Callable[[Client], Any]
    _: KW_ONLY
    objective: ObjectiveName | None = None
    loss: Measure | None = None
    score: Measure | None = None
    metrics: OwnMetrics | None = None
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.objective not in (None, *get_args(ObjectiveName)):
            names = ", ".join(get_args(ObjectiveName))
            raise ValueError(f"objective must be one of {names}, and not {self.objective!r}")
        if hasattr(self.model, "state_dict") and not isinstance(self.model, type):
            raise TypeError("model must build the model: give its class, or a function")
        check_directions(self.higher_is_better)

    def spec(self) -> DataSpec:
        """Return what a run records of the task."""
        target = Column(name="target", kind="numeric") if self.objective == "regression" else None
        return DataSpec(
            kind="task",
            input_shape=(1,),
            classes=tuple(map(str, self.classes)),
            objective=self.objective or "classes",
            target=target,
        )

    def for_client(self, client: Client, test_fraction: float | None) -> Task:
        """Load a client's `Task`. Without a `test_fraction`, a lone `Dataset` stays whole."""
        try:
            found = _as_datasets(self.data(client))
        except Exception as error:  # The user's own code may fail in any way.
            problem = f"The task cannot load the data of client {client.id}"
            raise DataError(f"{problem}: {describe_error(error)}") from error
        if is_dataset(found) and test_fraction is None:
            found = found, None
        elif is_dataset(found) and test_fraction is not None:
            rows = own_split(None, np.arange(len(found)), client.id, client.seed, test_fraction)
            found = [subset(found, part) for part in rows]
        is_pair = isinstance(found, tuple | list) and len(found) == 2
        if not (is_pair and is_dataset(found[0]) and (found[1] is None or is_dataset(found[1]))):
            fault = (
                f"the task's data returned {type(found).__name__}, and must return a Dataset with "
                "__len__ and __getitem__, or two of them for training and testing"
            )
            raise DataError(f"For client {client.id}, {fault}.", public=fault)
        return self.with_samples(*found)

    def with_samples(self, train: Any, test: Any = None) -> Task:
        """Return the `Task` of a client that has these samples."""
        objective = objective_for(self.spec()) if self.objective or not self.loss else None
        return Task(
            self.model,
            train,
            test,
            loss=self.loss or cross_entropy,
            score=self.score or (top1_correct if objective else None),
            objective=objective,
            metrics=self.metrics,
            higher_is_better=self.higher_is_better,
            collate=self.collate,
        )


def _as_datasets(found: Any) -> Any:
    """Wrap plain lists of samples, which a `Task` would take for a pair (inputs, targets)."""
    from torch.utils.data import Subset

    def wrapped(part: Any) -> Any:
        return Subset(part, range(len(part))) if isinstance(part, list) else part  # type: ignore[arg-type]

    if not isinstance(found, tuple | list) or len(found) != 2:
        return wrapped(found)
    firsts = [part[0] for part in found if isinstance(part, list) and part]
    # A list of inputs and a list of their labels are no training and test samples.
    if any(np.isscalar(first) or getattr(first, "ndim", None) == 0 for first in firsts):
        return found
    return tuple(map(wrapped, found))


def write_clients(folder: Path, clients: list[Client]) -> None:
    """List a simulation's clients for its workers."""
    write_atomically(folder / _CLIENTS, _LIST.dump_json(clients), durable=False)


def read_clients(folder: Path) -> list[Client]:
    return _LIST.validate_json((folder / _CLIENTS).read_bytes())


def find_task(reference: str) -> FederatedTask:
    function = cast(Callable[[], object], load_reference(reference))
    try:
        found = function()
    except Exception as error:  # The user's own code may fail in any way.
        cause = describe_error(error)
        raise SettingsError(f"{reference} fails when called with no arguments: {cause}") from error
    if not isinstance(found, FederatedTask):
        kind = type(found).__name__
        raise SettingsError(f"{reference} must return a novalayer.FederatedTask, and not {kind}.")
    return found
