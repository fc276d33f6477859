"""The public `Task`: everything that one client needs in order to learn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from task.common import DataError, Tensor
from task.data import lazy
from task.data.client_data import ClientData
from task.data.holdout import hold_out_highest
from task.data.spec import ObjectiveName
from task.data.splits import hold_out
from task.objectives import Measure, Objective
from task.objectives.catalog import objective_for, objective_named
from task.objectives.classes import cross_entropy, top1_correct

if TYPE_CHECKING:
    import torch


Samples = Any
"""A pair `(inputs, targets)` of arrays, or a `Dataset` that has a length."""
OwnMetrics = Callable[[Any, Any], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Task:
    """One client's model, data, loss and scoring. The defaults are for classification.

    Attributes:
        model: Builds the model. Its weights come from the server, and floating-point data is
            converted to its dtype.
        train: `(inputs, targets)`, as NumPy arrays or tensors with one row per sample. Or a torch
            `Dataset`, which is read batch by batch. A batch `(*inputs, targets)` is taken apart,
            and any other goes whole to the model and, as the targets, to the loss.
        test: Held-out samples in the same form. Without them the client is not scored.
        loss: Maps `(outputs, targets)` to the batch's mean loss.
        score: Maps `(outputs, targets)` to one value in [0, 1] per sample, whose mean is
            FLAYER's mixing weight. It is reported as accuracy, unless `metrics` are given.
            `None` reports the loss alone.
        augment: Changes each batch of training inputs, with torch's generator for its randomness.
        objective: `classes`, `regression`, `multi-label` or `survival`. It brings its metrics,
            and its loss and score unless those are given.
        metrics: Maps a held-out batch's `(outputs, targets)` to named values, each one number
            per sample or the batch's mean. Their means are reported, over the samples where they
            are finite.
        higher_is_better: For each of those names, `True` or `False`. Nothing is chosen or ranked
            by a metric that is not listed.
        collate: Makes a batch of a list of a `Dataset`'s samples. The default is torch's.
        ranks: A whole number for each training sample. Validation then takes the samples of the
            highest ranks, and never parts those of one rank, such as a patient's.
        groups: A whole number for each training sample that says whose it is, where one person
            has several.
        test_groups: The same for the held-out samples.
    """

    model: Callable[[], torch.nn.Module]
    train: Samples
    test: Samples | None = None
    _: KW_ONLY
    loss: Measure = cross_entropy
    score: Measure | None = top1_correct
    augment: Callable[[torch.Tensor], torch.Tensor] | None = None
    objective: ObjectiveName | Objective | None = None
    metrics: OwnMetrics | None = None
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None
    ranks: Tensor | None = None
    groups: Tensor | None = None
    test_groups: Tensor | None = None

    def __post_init__(self) -> None:
        if isinstance(self.objective, str) and self.objective not in get_args(ObjectiveName):
            names = ", ".join(get_args(ObjectiveName))
            raise DataError(f"Task.objective must be one of {names}; got {self.objective!r}.")
        for name, samples in (("train", self.train), ("test", self.test)):
            if samples is None or is_dataset(samples):
                continue
            if not isinstance(samples, tuple | list) or len(samples) != 2:
                raise DataError(
                    f"Task.{name} must be a pair (inputs, targets) of arrays, or a torch Dataset "
                    "that has a length."
                )
            inputs, targets = map(len, samples)
            if inputs != targets:
                raise DataError(f"Task.{name} has {inputs} inputs but {targets} targets.")
        if self.ranks is not None and np.shape(self.ranks) != (count_of(self.train),):
            raise DataError("Task.ranks needs one number for each training sample.")
        for name, samples in (("groups", self.train), ("test_groups", self.test)):
            given = getattr(self, name)
            if given is not None and np.shape(given) != (count_of(samples),):
                raise DataError(f"Task.{name} needs one number for each of its samples.")
        check_directions(self.higher_is_better)

    @classmethod
    def of_data(cls, model: Callable[[], torch.nn.Module], data: ClientData) -> Task:
        """Return the task of a client whose samples novalayer has read."""
        spec = data.manifest.spec
        train, test = ((spec.model_inputs(x), y) for x, y in (data.train, data.test))
        groups, test_groups = data.people or (None, None)
        task = cls(model, train, test, objective=objective_for(spec), ranks=data.ranks)
        return replace(task, groups=groups, test_groups=test_groups)

    def full_objective(self) -> Objective:
        """Return `objective`, with the loss and the score that replace its own."""
        has_loss, has_score = self.loss is not cross_entropy, self.score is not top1_correct
        if self.objective is None and (has_loss or has_score):
            return Objective(self.loss, self.score)
        named = self.objective or "classes"
        base = named if isinstance(named, Objective) else objective_named(named)
        loss = self.loss if has_loss else base.loss
        return replace(base, loss=loss, score=self.score if has_score else base.score)


def check_directions(higher_is_better: object) -> None:
    ways = higher_is_better.values() if isinstance(higher_is_better, Mapping) else [None]
    if not all(isinstance(way, bool) for way in ways):
        raise DataError(
            'higher_is_better must map each metric\'s name to True or False, as in {"dice": True}.'
        )


def is_dataset(samples: object) -> bool:
    """Tell whether `samples` can be indexed as a `Dataset` is, and is no pair or plain array."""
    is_indexed = hasattr(samples, "__getitem__") and hasattr(samples, "__len__")
    is_array = hasattr(samples, "dtype")
    return is_indexed and not is_array and not isinstance(samples, tuple | list | str | Mapping)


def count_of(samples: Samples | None) -> int:
    if samples is None:
        return 0
    return len(samples) if is_dataset(samples) else len(samples[1])


def subset(samples: Samples, rows: Tensor) -> Samples:
    if not is_dataset(samples):
        return tuple(part[rows] for part in samples)
    from torch.utils.data import Subset

    return Subset(samples, rows.tolist())


def for_validation(task: Task, fraction: float, rng: np.random.Generator) -> Task:
    """Set a share of the training samples aside, to be scored in place of the test samples."""
    if task.ranks is None:
        rows = list(map(np.sort, hold_out(rng.permutation(count_of(task.train)), fraction)))
    else:
        is_out = hold_out_highest(np.asarray(task.ranks), fraction)
        rows = list(map(np.flatnonzero, (~is_out, is_out)))
    train, held_out = (subset(task.train, own) for own in rows)
    groups, test_groups = (None if task.groups is None else task.groups[own] for own in rows)
    return replace(
        task, train=train, test=held_out, ranks=None, groups=groups, test_groups=test_groups
    )


def pooled(task: Task, everyone: Iterable[Task]) -> Task:
    """Give `task` the training samples of `everyone`."""
    tasks = list(everyone)
    parts: Sequence[Samples] = [other.train for other in tasks]
    if is_dataset(task.train):
        from torch.utils.data import ConcatDataset

        train: Samples = ConcatDataset(parts)
    else:
        inputs, targets = zip(*parts, strict=True)
        train = lazy.concatenate(inputs), np.concatenate(targets)
    return replace(task, train=train, ranks=None, groups=_joined_groups(tasks))


def _joined_groups(tasks: Sequence[Task]) -> Tensor | None:
    """Number the groups of several clients so that no two clients share a number."""
    if all(task.groups is None for task in tasks):
        return None
    parts, start = [], 0
    for task in tasks:
        count = count_of(task.train)
        own = np.arange(count) if task.groups is None else task.groups
        parts.append(start + np.unique(own, return_inverse=True)[1])
        start += count
    return np.concatenate(parts)
