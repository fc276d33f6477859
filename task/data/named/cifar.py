"""CIFAR-10 and CIFAR-100: the official Python or binary version, or folders of images."""

import pickletools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from task.common.errors import DataError
from task.common.storage import Tensor
from task.data.named.archives import Member, archives_in, candidate_folders, is_named, members
from task.data.named.download import fetch
from task.data.readers.images import SUFFIXES, decode
from task.data.samples import Labels, Prepared
from task.data.spec import DataSpec

_SHAPE, _PIXELS = (3, 32, 32), 3072
_BATCH = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")


@dataclass(frozen=True)
class CifarSource:
    name: str
    classes: int
    url: str
    md5: str

    def load(self, data_dir: Path) -> Prepared:
        places = self._find(data_dir) or fetch(self.name, {self.url: self.md5}, data_dir)
        names, batches, pictures = (
            list[str](),
            dict[str, tuple[Tensor, Tensor]](),
            dict[Any, Tensor](),
        )
        for path, read in _all_members(places):
            if path.suffix.lower() in SUFFIXES and len(path.parts) > 2 and path.name[0] != ".":
                key = (path.parts[-3] == "test", path.parts[-2], path.name)
                pictures[key] = decode((f"{path} in {places[0].parent}", read()), _SHAPE)
            elif _BATCH.fullmatch(path.name):
                batches[path.stem] = self._batch(str(path), read())
            elif path.name in ("batches.meta", "meta"):
                names = _pickled_list(
                    read(), "label_names" if self.classes == 10 else "fine_label_names", str
                )
            elif path.name in ("batches.meta.txt", "fine_label_names.txt"):
                names = read().decode().split()

        if batches:
            order = sorted(batches, key=lambda name: (name.startswith("test"), name))
            inputs, labels = (np.concatenate([batches[name][i] for name in order]) for i in (0, 1))
            train_count = sum(
                len(batches[name][1]) for name in order if not name.startswith("test")
            )
            if len(order) != (6 if self.classes == 10 else 2):
                raise DataError(
                    f"{places[0]} is incomplete: it has only the batches {', '.join(order)}."
                )
        else:
            keys = sorted(pictures)
            found = Labels.of([label for _, label, _ in keys])
            names, labels, train_count = (
                list(found.names),
                found.codes,
                sum(not key[0] for key in keys),
            )
            inputs = np.array([pictures.pop(key) for key in keys])
        if len(names) != self.classes or labels.max() >= self.classes:
            raise DataError(
                f"{places[0]} has {len(names)} classes, and {self.name} has {self.classes}."
            )
        spec = DataSpec(name=self.name, input_shape=_SHAPE, classes=tuple(names), pixel_max=255)
        return Prepared(spec, inputs, labels, train_count)

    def _find(self, data_dir: Path) -> list[Path]:
        for folder in candidate_folders(data_dir, self.name):
            if (folder / "train").is_dir() and (folder / "test").is_dir():
                return [folder / "train", folder / "test"]
            for inner in candidate_folders(folder, self.name):
                if is_named(inner, self.name) and any(
                    _BATCH.fullmatch(f.name) and f.is_file() for f in inner.glob("*")
                ):
                    return [inner]
            if archives := archives_in(folder, self.name):
                return [a for a in archives if re.search("python|binary", a.name)][:1] or archives
        return []

    def _batch(self, name: str, content: bytes) -> tuple[Tensor, Tensor]:
        try:
            if name.endswith(".bin"):
                label_bytes = 1 if self.classes == 10 else 2
                rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _PIXELS)
                return rows[:, label_bytes:].reshape(-1, *_SHAPE), rows[:, label_bytes - 1]
            labels = np.array(
                _pickled_list(content, "labels" if self.classes == 10 else "fine_labels", int)
            )
            pixels = max((v for v in _literals(content) if isinstance(v, str | bytes)), key=len)
            raw = pixels.encode("latin-1") if isinstance(pixels, str) else pixels
            return np.frombuffer(raw, np.uint8).reshape(len(labels), *_SHAPE), labels
        except ValueError as error:
            raise DataError(f"{name} is not a whole batch of {self.name}: {error}.") from error


def _all_members(places: Iterable[Path]) -> Iterator[Member]:
    for place in places:
        yield from members(place)


def _literals(content: bytes) -> Iterator[Any]:
    """Yield a pickle's numbers and strings. It is only disassembled, so it can run no code."""
    for opcode, value, _ in pickletools.genops(content):
        if re.search("INT|STRING|BYTES|UNICODE", opcode.name):
            yield value
        elif opcode.name in ("EMPTY_LIST", "GLOBAL", "SETITEMS"):
            yield None


def _pickled_list(content: bytes, key: str, kind: type) -> list[Any]:
    """Return the list that is stored under `key`."""
    literals = _literals(content)
    next((value for value in literals if value == key), None)
    next(literals, None)
    values = []
    for value in literals:
        if not isinstance(value, kind) or value in _META_KEYS:
            break
        values.append(value)
    return values


_META_KEYS = ("num_vis", "num_cases_per_batch", "coarse_label_names")

CIFAR10 = CifarSource(
    "cifar10",
    10,
    "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    "c58f30108f718f92721af3b95e74349a",
)
CIFAR100 = CifarSource(
    "cifar100",
    100,
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
    "eb9058c3a382ffc7106e4002c42a8d85",
)
