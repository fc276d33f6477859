"""`Task`: everything that one client needs in order to learn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from task.common import DataError, Tensor
from task.common.lazy import concatenate
from task.config.data_settings import ObjectiveName
from task.data.sources.client_data import ClientData
from task.data.sources.targets import Labels
from task.data.splits.holdout import hold_out_first, hold_out_highest
from task.objectives.losses import cross_entropy, top1_correct
from task.objectives.objective import Measure, Objective, objective_for, objective_named

if TYPE_CHECKING:
    import torch

TaskSamples = Any
"""A pair `(inputs, targets)` of arrays, or a `Dataset` that has a length."""
OwnMetrics = Callable[[Any, Any], Mapping[str, Any]]
"""Maps a batch's `(outputs, targets)` to named values."""


@dataclass(frozen=True, eq=False)
class TaskDefinition:
    """What a task is apart from its samples: the part that `Task` and `FederatedTask` share."""

    model: Callable[[], torch.nn.Module]
    _: KW_ONLY
    objective: ObjectiveName | Objective | None = None
    loss: Measure | None = None
    score: Measure | None = None
    metrics: OwnMetrics | None = None
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        kind, names = type(self).__name__, get_args(ObjectiveName)
        if hasattr(self.model, "state_dict") and not isinstance(self.model, type):
            raise DataError(f"{kind}.model must build the model: give its class, or a function.")
        if not isinstance(self.objective, Objective) and self.objective not in (None, *names):
            choices = ", ".join(names)
            raise DataError(f"{kind}.objective must be one of {choices}; got {self.objective!r}.")
        directions = self.higher_is_better
        if not isinstance(directions, Mapping) or set(map(type, directions.values())) - {bool}:
            raise DataError(
                "higher_is_better must map each metric's name to True or False, as in "
                '{"dice": True}.'
            )


@dataclass(frozen=True, eq=False)
class Task(TaskDefinition):
    """One client's model, samples, loss and scoring. The defaults are for classification.

    A Flower app of your own returns a `Task` for each client: see `build_client_app`. The arguments
    after `test` are keyword-only.

    Attributes:
        model: Builds the `nn.Module`, without arguments. Its weights come from the server, and
            floating-point data is converted to its dtype.
        train: `(inputs, targets)`, as NumPy arrays or tensors with one row per sample. Or a torch
            `Dataset`, which is read batch by batch. `FederatedTask` says what a batch may be.
        test: Held-out samples in the same form. Without them the client is not scored.
        objective: `classes`, `regression`, `multi-label`, `survival` or `segmentation`. It brings
            its metrics, and its loss and score unless those are given.
        loss: Maps `(outputs, targets)` to the batch's mean loss. The default is cross-entropy.
        score: Maps `(outputs, targets)` to one value in [0, 1] per sample. The mean is FLAYER's
            mixing weight, and is reported as accuracy unless `metrics` are given. The default is
            top-1 correctness, for labels of the shape (n,) or (n, 1), or one-hot. With `None`,
            only the loss is reported, and FLAYER needs `flayer_mixing="none"`.
        metrics: Maps a held-out batch's `(outputs, targets)` to named values, as in
            `FederatedTask`.
        higher_is_better: Maps each of those names to `True` or `False`.
        collate: Makes a batch of a list of a `Dataset`'s samples. The default is torch's.
        augment: Changes each batch of training inputs, with torch's generator for its randomness.
        ranks: A whole number for each training sample. Validation then takes the samples of the
            highest ranks, and never separates those of one rank, such as a patient's.
        groups: A whole number for each training sample that says whose it is, where one person
            has several. DP then protects each person, and not each sample.
        test_groups: The same for the held-out samples.
        subgroups: For a table that novalayer has read, each training sample's value in each column
            of the setting `subgroups`. The code -1 is in no subgroup.
        test_subgroups: The same for the held-out samples.

    Examples:
        >>> import torch
        >>> inputs, labels = torch.randn(100, 4), torch.arange(100) % 3
        >>> task = Task(
        ...     lambda: torch.nn.Linear(4, 3),
        ...     train=(inputs[:80], labels[:80]),
        ...     test=(inputs[80:], labels[80:]),
        ... )
        >>> task.full_objective().name
        'classes'
    """

    train: TaskSamples
    test: TaskSamples | None = None
    _: KW_ONLY
    loss: Measure = cross_entropy
    score: Measure | None = top1_correct
    augment: Callable[[torch.Tensor], torch.Tensor] | None = None
    ranks: Tensor | None = None
    groups: Tensor | None = None
    test_groups: Tensor | None = None
    subgroups: Mapping[str, Labels] = field(default_factory=dict)
    test_subgroups: Mapping[str, Labels] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_samples("train", self.train)
        _check_samples("test", self.test)
        for name, samples in (
            ("ranks", self.train),
            ("groups", self.train),
            ("test_groups", self.test),
        ):
            numbers = getattr(self, name)
            if numbers is not None and np.shape(numbers) != (sample_count(samples),):
                raise DataError(f"Task.{name} needs one number for each of its samples.")

    @classmethod
    def of_data(cls, model: Callable[[], torch.nn.Module], data: ClientData) -> Task:
        """Return the task of a client whose samples novalayer has read."""
        spec = data.manifest.spec
        train, test = ((spec.model_inputs(x), y) for x, y in (data.train, data.test))
        groups, test_groups = data.people or (None, None)
        subgroups: tuple[dict[str, Labels], ...] = {}, {}
        for part, raw in zip(subgroups, data.raw or (), strict=False):
            codes = np.nan_to_num(raw.subgroups, nan=-1).astype(np.int64)
            for column, own in zip(spec.subgroups, codes.T, strict=True):
                part[column.title] = Labels(column.levels, own)
        return cls(
            model,
            train,
            test,
            objective=objective_for(spec),
            ranks=data.ranks,
            groups=groups,
            test_groups=test_groups,
            subgroups=subgroups[0],
            test_subgroups=subgroups[1],
        )

    def full_objective(self) -> Objective:
        """Return the objective to train and score by, with the given loss and score in place."""
        has_loss, has_score = self.loss is not cross_entropy, self.score is not top1_correct
        if self.objective is None and (has_loss or has_score):
            return Objective(self.loss, self.score)
        named = self.objective or "classes"
        base = named if isinstance(named, Objective) else objective_named(named)
        if not (has_loss or has_score):
            return base
        loss = self.loss if has_loss else base.loss
        return replace(base, loss=loss, score=self.score if has_score else base.score)


def _check_samples(name: str, samples: TaskSamples | None) -> None:
    if samples is None or is_dataset(samples):
        return
    if not isinstance(samples, tuple | list) or len(samples) != 2:
        raise DataError(
            f"Task.{name} must be a pair (inputs, targets) of arrays, or a torch Dataset that has "
            "a length."
        )
    inputs, targets = map(len, samples)
    if inputs != targets:
        raise DataError(f"Task.{name} has {inputs} inputs but {targets} targets.")


def is_dataset(samples: object) -> bool:
    """Tell whether `samples` can be indexed as a `Dataset` is, and is no pair or plain array."""
    is_indexed = hasattr(samples, "__getitem__") and hasattr(samples, "__len__")
    is_array = hasattr(samples, "dtype")
    return is_indexed and not is_array and not isinstance(samples, tuple | list | str | Mapping)


def sample_count(samples: TaskSamples | None) -> int:
    """Count the samples in a pair of arrays or a `Dataset`."""
    if samples is None:
        return 0
    return len(samples) if is_dataset(samples) else len(samples[1])


def subset(samples: TaskSamples, rows: Tensor) -> TaskSamples:
    """Return some rows of a pair of arrays or a `Dataset`, in the same form."""
    if not is_dataset(samples):
        return tuple(part[rows] for part in samples)
    from torch.utils.data import Subset

    return Subset(samples, rows.tolist())


def for_validation(task: Task, fraction: float, rng: np.random.Generator) -> Task:
    """Set a `fraction` of the training samples aside, to be scored in place of the test samples."""
    if task.ranks is None:
        rows = hold_out_first(rng.permutation(sample_count(task.train)), fraction)
        train, validation = np.sort(rows.train), np.sort(rows.test)
    else:
        is_validation = hold_out_highest(np.asarray(task.ranks), fraction)
        train, validation = np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
    return replace(
        task,
        train=subset(task.train, train),
        test=subset(task.train, validation),
        ranks=None,
        groups=None if task.groups is None else task.groups[train],
        test_groups=None if task.groups is None else task.groups[validation],
        subgroups=_subgroups_of(task, train),
        test_subgroups=_subgroups_of(task, validation),
    )


def _subgroups_of(task: Task, rows: Tensor) -> dict[str, Labels]:
    return {name: Labels(own.names, own.codes[rows]) for name, own in task.subgroups.items()}


def scored_on_training_samples(task: Task) -> Task:
    """Return the task with its training samples in place of the held-out ones."""
    return replace(task, test=task.train, test_groups=task.groups, test_subgroups=task.subgroups)


def without_holdout(task: Task) -> Task:
    """Return the task with its held-out samples added to its training samples."""
    if not sample_count(task.test):
        return task
    subgroups = {
        name: Labels(own.names, np.concatenate([own.codes, task.test_subgroups[name].codes]))
        for name, own in task.subgroups.items()
    }
    of_test = replace(task, train=task.test, ranks=None, groups=task.test_groups)
    return replace(pooled(task, [task, of_test]), subgroups=subgroups)


def pooled(task: Task, everyone: Iterable[Task]) -> Task:
    """Give `task` the training samples of `everyone`, for the algorithm `pooled`."""
    tasks = list(everyone)
    parts: Sequence[TaskSamples] = [other.train for other in tasks]
    if is_dataset(task.train):
        from torch.utils.data import ConcatDataset

        train: TaskSamples = ConcatDataset(parts)
    else:
        inputs, targets = zip(*parts, strict=True)
        train = concatenate(inputs), np.concatenate(targets)
    return replace(task, train=train, ranks=None, groups=_joined_groups(tasks))


def _joined_groups(tasks: Sequence[Task]) -> Tensor | None:
    """Number the groups of several clients so that no two clients share a number."""
    if all(task.groups is None for task in tasks):
        return None
    parts, start = [], 0
    for task in tasks:
        count = sample_count(task.train)
        own = np.arange(count) if task.groups is None else task.groups
        parts.append(start + np.unique(own, return_inverse=True)[1])
        start += count
    return np.concatenate(parts)
