"""A client's samples as batches on the model's device.

Arrays that are in memory move to the device once, and stay there. Lazy arrays, scans and a user's
`Dataset` are streams, which are read batch by batch. Either way, a batch is a list of the targets
and then the inputs.
"""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional

from task.common import Tensor
from task.common.lazy import LazyArray
from task.config.plan import Plan
from task.task import Task, TaskSamples, is_dataset
from task.training.device_model import DeviceModel
from task.training.patches import patches_at_once, random_patch, segment_volume, structure_centres

Augment = Callable[[torch.Tensor], torch.Tensor] | None
"""A random change to a batch of training inputs, such as `crop_and_flip`."""
_Bounds = list[tuple[int, int]]

# Small batches are gathered several at a time, because each call into torch has a fixed cost.
_GATHERED_BYTES = 1 << 18


class Stream(ABC):
    """Samples that are read one batch at a time."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: Tensor) -> list[Any]:
        """Return the targets and then the inputs of some rows, on the device."""

    def in_order(self, size: int) -> Iterator[tuple[int, list[Any]]]:
        """Yield every sample once, in batches, each with its size."""
        for start in range(0, len(self), size):
            rows = np.arange(start, min(start + size, len(self)))
            yield len(rows), self.batch(rows)


class ArrayStream(Stream):
    """Inputs that stay on disk until they are needed, with all their targets on the device."""

    def __init__(self, model: DeviceModel, inputs: LazyArray, targets: Tensor) -> None:
        self._model, self._inputs, self.targets = model, inputs, model.on_device(targets)

    def __len__(self) -> int:
        return len(self._inputs)

    def batch(self, rows: Tensor) -> list[Any]:
        targets = self.targets[torch.from_numpy(rows).to(self.targets.device)]
        return [targets, self._model.on_device(self._inputs[rows].read())]


class ScanStream(Stream):
    """Scans of any size with their masks. A batch has a random patch of each."""

    def __init__(self, model: DeviceModel, scans: LazyArray) -> None:
        self._model, self._scans, self._patch = model, scans, scans.sample_shape[1:]
        self._centres: dict[int, list[Tensor]] = {}

    def __len__(self) -> int:
        return len(self._scans)

    def batch(self, rows: Tensor) -> list[Any]:
        rng, patches = np.random.default_rng(int(torch.randint(2**62, ()))), []
        for row, scan in zip(rows.tolist(), self._scans[rows].read(), strict=True):
            if row not in self._centres:
                self._centres[row] = structure_centres(scan.mask)
            patches.append(random_patch(scan, self._patch, self._centres[row], rng))
        parts = [patch.mask for patch in patches], [patch.image for patch in patches]
        return [self._model.on_device(np.stack(part)) for part in parts]

    def in_order(self, size: int) -> Iterator[tuple[int, list[Any]]]:
        return super().in_order(min(size, patches_at_once(self._patch)))

    def segmented(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the model's logits for each whole scan, and its mask, as batches of one."""
        for row in range(len(self)):
            [scan] = self._scans[row : row + 1].read()
            logits = segment_volume(self._model, scan.image, self._patch)
            yield torch.from_numpy(logits)[None], torch.from_numpy(scan.mask)[None]


class DatasetStream(Stream):
    """A user's torch `Dataset`.

    A collated batch `(*inputs, targets)` is taken apart. Any other is both input and target.
    """

    def __init__(self, model: DeviceModel, dataset: Any, task: Task) -> None:
        from torch.utils.data import default_collate

        self._model, self._dataset, self._collate = model, dataset, task.collate or default_collate

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, rows: Tensor) -> list[Any]:
        with _seeded_like_torch():
            batch = self._to_device(self._collate([self._dataset[row] for row in rows.tolist()]))
        if type(batch) in (tuple, list) and len(batch) > 1:
            return [batch[-1], *batch[:-1]]
        whole = batch[0] if type(batch) in (tuple, list) else batch
        return [whole, whole]

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._model.on_device(value)
        if hasattr(value, "to"):  # Such as a graph, a tokenizer's output or a packed sequence.
            return value.to(self._model.device)
        if isinstance(value, MutableMapping):
            moved = copy.copy(value)
            moved.update({key: self._to_device(item) for key, item in value.items()})
            return moved
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))(map(self._to_device, value))
        return value


DeviceSamples = list[torch.Tensor] | Stream
"""A client's samples: the targets and the inputs on the device, or a stream of them."""


class TrainingBatch(NamedTuple):
    """One step's samples. `tensors` are the targets and then the inputs."""

    starts_epoch: bool
    size: int
    tensors: list[Any]


def samples_on_device(model: DeviceModel, samples: TaskSamples, task: Task) -> DeviceSamples:
    """Move the samples of `task` to the model's device, or wrap them in a stream that does."""
    if is_dataset(samples):
        return DatasetStream(model, samples, task)
    inputs, targets = samples
    if isinstance(inputs, LazyArray) and task.full_objective().name == "segmentation":
        return ScanStream(model, inputs)
    if isinstance(inputs, LazyArray):
        return ArrayStream(model, inputs, targets)
    return [model.on_device(targets), model.on_device(inputs)]


def batch_of(samples: DeviceSamples, rows: Tensor) -> list[Any]:
    """Return the targets and then the inputs of some rows."""
    if isinstance(samples, Stream):
        return samples.batch(rows)
    places = torch.from_numpy(rows).to(samples[0].device)
    return [tensor.index_select(0, places) for tensor in samples]


def count_samples(samples: DeviceSamples) -> int:
    """Return the number of samples."""
    return len(samples) if isinstance(samples, Stream) else len(samples[0])


def training_batches(
    samples: DeviceSamples, plan: Plan, rng: Generator, *, fill_last: bool = False
) -> Iterator[TrainingBatch]:
    """Yield the batches of epoch after epoch, without end.

    With `fill_last`, a partial batch that follows a full one is filled up with the epoch's first
    samples. The number of steps stays the plan's.
    """
    count = count_samples(samples)
    bounds, orders = plan.batch_bounds(count), plan.orders(count, rng)
    if fill_last and len(bounds) > 1:
        start, end = bounds[-1]
        bounds[-1] = start, max(end, start + plan.batch_size)
        orders = (np.resize(order, bounds[-1][1]) for order in orders)
    if isinstance(samples, Stream):
        return _streamed(samples, bounds, orders)
    return _gathered(samples, bounds, orders, plan)


def batches_in_order(samples: DeviceSamples, size: int) -> Iterator[tuple[int, list[Any]]]:
    """Yield every sample once, in batches, each with its size."""
    if isinstance(samples, Stream):
        yield from samples.in_order(size)
        return
    for targets, *inputs in zip(*(tensor.split(size) for tensor in samples), strict=True):
        # A model may change its inputs in place.
        yield len(targets), [targets, *(tensor.clone() for tensor in inputs)]


def crop_and_flip(images: torch.Tensor) -> torch.Tensor:
    """Augment images: shift each by up to an eighth of its side, and mirror half of them."""
    count, _, height, width = images.shape
    margin, device = max(min(height, width) // 8, 1), images.device
    padded = functional.pad(images, [margin] * 4, value=-1.0)  # Black, once scaled.
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2).contiguous()


def _streamed(stream: Stream, bounds: _Bounds, orders: Iterator[Tensor]) -> Iterator[TrainingBatch]:
    for order in orders:
        for start, end in bounds:
            yield TrainingBatch(start == 0, end - start, stream.batch(order[start:end]))


def _gathered(
    tensors: Sequence[torch.Tensor], bounds: _Bounds, orders: Iterator[Tensor], plan: Plan
) -> Iterator[TrainingBatch]:
    batch_bytes = sum(tensor.nbytes for tensor in tensors) // len(tensors[0]) * plan.batch_size
    at_once = min(max(_GATHERED_BYTES // max(batch_bytes, 1), 1), plan.steps or len(bounds))
    for epoch_order in orders:
        order = torch.from_numpy(epoch_order).to(tensors[0].device)
        for first in range(0, len(bounds), at_once):
            group = bounds[first : first + at_once]
            rows = order[group[0][0] : group[-1][1]]
            sizes = [end - start for start, end in group]
            parts = (tensor.index_select(0, rows).split(sizes) for tensor in tensors)
            for number, batch in enumerate(zip(*parts, strict=True), first):
                # Detached, so that a model may change its inputs in place.
                detached = [tensor.detach() for tensor in batch]
                yield TrainingBatch(number == 0, sizes[number - first], detached)


@contextmanager
def _seeded_like_torch() -> Iterator[None]:
    """Seed `random` and `np.random` from torch, so that a `Dataset` that uses them repeats."""
    states = random.getstate(), np.random.get_state()
    seed = int(torch.randint(2**31, ()))
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
