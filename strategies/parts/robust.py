"""What bounds the harm of a client that lies."""

import math
import tempfile
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from strategies.parts.combiners import Combiner
from strategies.parts.part import Feature
from strategies.protocol.sparse import Masked, Upload, dense
from task.common import Tensor
from task.common.storage import writing

_MOST_ENTRIES_IN_MEMORY = 1 << 21


class ByRank(Combiner):
    """The unweighted mean of each entry's middle values (Yin et al., ICML 2018).

    The updates wait in a file without a name, and come back a slice of each at a time.
    """

    refuses = (Feature.MASKS, Feature.FEW_ENTRIES)

    def __init__(self) -> None:
        self._offsets: dict[str, list[int]] = defaultdict(list)
        self._shapes: dict[str, tuple[int, ...]] = {}

    @abstractmethod
    def left_out(self, count: int) -> int:
        """Return how many of `count` values are left out at each end."""

    def middle(self, values: Tensor) -> Any:
        """Combine along the last axis."""
        count = values.shape[-1]
        cut = self.left_out(count)
        return np.sort(values)[..., cut : count - cut].mean(axis=-1)

    def add(self, name: str, tensor: Any, weight: float, normaliser: float) -> None:
        self._shapes[name] = tensor.shape
        with writing(Path(tempfile.gettempdir())):
            self._offsets[name].append(self._file.seek(0, 2))
            self._file.write(np.divide(tensor.reshape(-1), normaliser, dtype=np.float64).data)
            self._file.flush()

    def result(self, name: str, scale: float, default: Tensor) -> Tensor:
        offsets, combined = self._offsets[name], np.empty(math.prod(self._shapes[name]))
        width = max(_MOST_ENTRIES_IN_MEMORY // len(offsets), 1)
        for start in range(0, len(combined), width):
            part = combined[start : start + width]
            values = np.empty((len(part), len(offsets)))
            for column, offset in enumerate(offsets):
                self._file.seek(offset + start * part.itemsize)
                values[:, column] = np.frombuffer(self._file.read(part.nbytes))
            part[:] = scale * self.middle(values)
        return combined.reshape(self._shapes[name])

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


class Median(ByRank):
    def left_out(self, count: int) -> int:
        return (count - 1) // 2


class TrimmedMean(ByRank):
    """Leaves out ⌈share · count⌉ values at each end, and at most as many as the median does."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share = Fraction(str(share))

    def left_out(self, count: int) -> int:
        return min(math.ceil(self._share * count), (count - 1) // 2)


def clipped(
    upload: Upload,
    origins: Mapping[str, Tensor],
    parameters: Collection[str],
    limit: float,
) -> Upload:
    """Scale the change of the `parameters` down to the norm `limit` (Sun et al., 2019).

    `origins` has the global model's tensors for those that are uploaded as weights.
    """
    parts = {}
    for name in sorted(upload.keys() & parameters):
        tensor, origin = upload[name], origins.get(name, np.zeros(()))
        if type(tensor) is Masked:
            origin = np.broadcast_to(origin, tensor.shape)[tensor.kept]
        values = tensor.values if type(tensor) is Masked else dense(tensor)
        parts[name] = origin, np.subtract(values, origin, dtype=np.float64)
    norm = norm_of([change for _, change in parts.values()])
    if norm <= limit:
        return upload
    shorter = dict(upload)
    for name, (origin, change) in parts.items():
        tensor, values = upload[name], np.asarray(origin + limit / norm * change)
        shorter[name] = Masked(tensor.kept, values) if type(tensor) is Masked else values
    return shorter


def norm_of(tensors: Collection[Tensor]) -> float:
    return math.sqrt(sum(float(np.square(tensor).sum()) for tensor in tensors))
