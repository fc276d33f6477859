"""`ClientData`: one client's encoded training and test samples, and the two ways to store them.

- A *client folder* holds a manifest and the samples. `novalayer partition` writes such folders, and
  a site caches its encoded data in one.
- A simulation packs all its clients into one file with an index, because it may have thousands.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from task.common import DataError
from task.common.lazy import Inputs, LazyArray, concatenate
from task.common.records import FrozenModel, Name
from task.common.storage import Tensor, Tensors, checksum, write_atomically, writing
from task.data.schema.spec import DataSpec
from task.data.sources.images.loaders import content_tensors, copy_files, from_tensors, to_tensors
from task.data.sources.prepared import PreparedSamples, refit
from task.data.sources.raw_rows import RawRows
from task.data.sources.scans.cache import ScanLoader

MANIFEST = "client.json"
SAMPLES = "samples.safetensors"
_RANKS = "ranks"
_PEOPLE = ("train_people", "test_people")
_RAW = ("raw_train_", "raw_test_")

_PACKED_SAMPLES, _PACKED_INDEX = "samples.bin", "index.bin"
_INDEX_ENTRY = np.dtype([("client", "S64"), ("start", np.int64), ("size", np.int64)])


class ClientManifest(FrozenModel):
    """Whose samples a client folder holds, and how they are encoded."""

    format: Literal[1] = 1
    client: Name | None = None
    """The client id. Without it, a site goes by its own name."""
    spec: DataSpec


@dataclass(frozen=True, eq=False)
class ClientData:
    """One client's samples, encoded and split.

    Attributes:
        manifest: The client's id and the encoding.
        train: The inputs and the targets. `DataSpec.model_inputs` converts the inputs for a model,
            and `DataSpec.blank_targets` describes the targets.
        test: The held-out samples, in the same form.
        ranks: Of the training samples, where validation must keep groups whole or take the latest.
        people: The person behind each training and each test sample, where people recur.
        raw: The training and the test rows in their own units, for a study or for subgroups.
    """

    manifest: ClientManifest
    train: tuple[Inputs, Tensor]
    test: tuple[Inputs, Tensor]
    ranks: Tensor | None = None
    people: tuple[Tensor, Tensor] | None = None
    raw: tuple[RawRows, RawRows] | None = None

    @classmethod
    def of_rows(
        cls,
        manifest: ClientManifest,
        inputs: Inputs,
        targets: Tensor,
        train: Tensor,
        test: Tensor,
        ranks: Tensor | None = None,
        people: Tensor | None = None,
        raw: RawRows | None = None,
    ) -> Self:
        """Take the rows `train` and `test` from a data set, as far as the run can use them."""
        own_raw = None
        if raw is not None:
            trains, raw_train = raw.take(train).usable(manifest.spec)
            tests, raw_test = raw.take(test).usable(manifest.spec)
            train, test, own_raw = train[trains], test[tests], (raw_train, raw_test)
            ranks = None if ranks is None else ranks[trains]
        parts = (inputs[train], targets[train]), (inputs[test], targets[test])
        own_people = None if people is None else (people[train], people[test])
        return cls(manifest, *parts, ranks, own_people, own_raw)

    def for_spec(self, spec: DataSpec) -> Self:
        """Convert the samples for a run with another `spec`, or raise `RefusalError`."""
        own = self.manifest.spec
        if spec == own:
            return self
        manifest = self.manifest.model_copy(update={"spec": spec})
        return replace(self._with_inputs(lambda x: refit(x, own, spec)), manifest=manifest)

    def as_samples(self) -> PreparedSamples:
        """Join the two parts into one data set, whose test part stays marked."""
        inputs = concatenate([self.train[0], self.test[0]])
        targets = np.concatenate([self.train[1], self.test[1]])
        samples = PreparedSamples(self.manifest.spec, inputs, targets, len(self.train[1]))
        if self.ranks is not None:
            latest = np.full(len(self.test[1]), self.ranks.max(initial=0) + 1)
            samples.times = np.concatenate([self.ranks, latest])
        samples.people = np.concatenate(self.people) if self.people else None
        samples.raw = RawRows.joined(self.raw) if self.raw else None
        return samples

    def label_counts(self) -> list[int]:
        """Count the training samples of each class or label. Other objectives have neither."""
        spec, targets = self.manifest.spec, self.train[1]
        if spec.objective in ("multi-label", "segmentation"):
            return [int(count) for count in np.count_nonzero(targets, axis=0)]
        if spec.objective == "classes":
            return [int(count) for count in np.bincount(targets, minlength=len(spec.classes))]
        return []

    def fingerprint(self) -> str:
        """Return a digest of the client's id and samples, whatever the paths of their files."""
        return checksum(self._sample_tensors(content_tensors), {"client": self.manifest.client})

    def save(self, folder: Path, *, durable: bool = True, linked: bool = False) -> None:
        """Write a client folder. Unless it may be `linked` to image files, it gets copies."""
        data = self if linked else self._with_inputs(lambda x: copy_files(x, folder, durable))
        write_atomically(folder / SAMPLES, safetensors.numpy.save(data.tensors()), durable=durable)
        manifest = self.manifest.model_dump_json(indent=2, exclude_none=True) + "\n"
        write_atomically(folder / MANIFEST, manifest.encode(), durable=durable)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a client folder, or raise `DataError`."""
        manifest, path = read_manifest(folder), folder / SAMPLES
        try:
            return cls.of_tensors(manifest, safetensors.numpy.load_file(path), path)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise DataError(f"Cannot read {path}: {error}.") from error
        except KeyError as missing:
            raise DataError(f"{path} has no tensor {missing}.") from None

    def tensors(self) -> Tensors:
        """Return the tensors to store. For lazy images, these say where to read them from."""
        people = dict(zip(_PEOPLE, self.people, strict=True)) if self.people else {}
        return self._sample_tensors(to_tensors) | people

    @classmethod
    def of_tensors(cls, manifest: ClientManifest, tensors: Tensors, path: Path) -> Self:
        """Undo `tensors`, and check that what was read from `path` fits the manifest."""
        train, test = (_checked_part(tensors, p, manifest.spec, path) for p in ("train", "test"))
        ranks = tensors.get(_RANKS)
        if ranks is not None and not _is_integer_each(ranks, train[1]):
            raise DataError(f"{_RANKS} in {path} needs one whole number for each training sample.")
        raw = None
        if manifest.spec.has_raw_rows:
            raw = RawRows.of_tensors(tensors, _RAW[0]), RawRows.of_tensors(tensors, _RAW[1])
        if _PEOPLE[0] not in tensors:
            return cls(manifest, train, test, ranks, raw=raw)
        for name, (_, targets) in zip(_PEOPLE, (train, test), strict=True):
            if not _is_integer_each(tensors[name], targets):
                raise DataError(f"{name} in {path} needs one whole number for each sample.")
        return cls(manifest, train, test, ranks, (tensors[_PEOPLE[0]], tensors[_PEOPLE[1]]), raw)

    def _with_inputs(self, change: Callable[[Inputs], Inputs]) -> Self:
        train, test = ((change(inputs), targets) for inputs, targets in (self.train, self.test))
        return replace(self, train=train, test=test)

    def _sample_tensors(self, as_tensors: Callable[[Inputs], Tensors]) -> Tensors:
        ranks = {} if self.ranks is None else {_RANKS: self.ranks}
        raw = self.raw[0].tensors(_RAW[0]) | self.raw[1].tensors(_RAW[1]) if self.raw else {}
        return (
            ranks
            | raw
            | {
                f"{part}_{name}": np.ascontiguousarray(tensor)
                for part, (inputs, targets) in (("train", self.train), ("test", self.test))
                for name, tensor in (as_tensors(inputs) | {"labels": targets}).items()
            }
        )


def read_manifest(folder: Path) -> ClientManifest:
    """Read a client folder's manifest, or raise `DataError`."""
    path = folder / MANIFEST
    try:
        return ClientManifest.model_validate_json(path.read_bytes())
    except OSError as error:
        advice = "`novalayer partition` writes such folders."
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise DataError(f"{path} is not valid: {field} {first['msg']}.") from error


def write_clients(folder: Path, clients: Iterable[tuple[str, ClientData]]) -> None:
    """Pack a simulation's clients into one file, as one safetensors block after another."""
    entries = []
    with writing(folder / _PACKED_SAMPLES):
        folder.mkdir(exist_ok=True)
        with (folder / _PACKED_SAMPLES).open("wb") as file:
            for client, data in clients:
                start = file.tell()
                entries.append((client, start, file.write(safetensors.numpy.save(data.tensors()))))
        np.array(entries, _INDEX_ENTRY).tofile(folder / _PACKED_INDEX)


class StoredClient:
    """The client at one `position` among those that `write_clients` packed into `folder`."""

    def __init__(self, folder: Path, position: int) -> None:
        with (folder / _PACKED_INDEX).open("rb", buffering=0) as file:
            file.seek(position * _INDEX_ENTRY.itemsize)
            entry = np.frombuffer(file.read(_INDEX_ENTRY.itemsize), _INDEX_ENTRY)
        client, self._start, self._size = entry[0].item()
        self._path = folder / _PACKED_SAMPLES
        self.id: str = client.decode()

    def load(self, spec: DataSpec) -> ClientData:
        """Read this client's samples, and nobody else's."""
        with self._path.open("rb") as file:
            file.seek(self._start)
            tensors = safetensors.numpy.load(file.read(self._size))
        return ClientData.of_tensors(ClientManifest(client=self.id, spec=spec), tensors, self._path)


def _is_integer_each(numbers: Tensor, targets: Tensor) -> bool:
    return numbers.shape == (len(targets),) and numbers.dtype.kind == "i"


def _checked_part(tensors: Tensors, part: str, spec: DataSpec, path: Path) -> tuple[Inputs, Tensor]:
    own = {name.removeprefix(f"{part}_"): tensor for name, tensor in tensors.items()}
    inputs = (ScanLoader.from_tensors if "scans" in own else from_tensors)(own, spec, path.parent)
    if inputs is None:
        inputs = tensors[f"{part}_inputs"]
    targets = tensors[f"{part}_labels"]
    subject = f"The {part} samples in {path}"
    if inputs.shape[1:] != spec.input_shape:
        raise DataError(f"{subject} have the shape {inputs.shape[1:]}, not {spec.input_shape}.")
    if fault := _fault_in_targets(targets, len(inputs), spec):
        raise DataError(f"{subject} {fault}.")
    values = inputs.keys if isinstance(inputs, LazyArray) else inputs
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DataError(f"{subject} hold values that are not finite.")
    return inputs, targets.astype(spec.blank_targets(0).dtype)


def _fault_in_targets(targets: Tensor, count: int, spec: DataSpec) -> str | None:
    has_shape = targets.shape == (count, *spec.blank_targets(0).shape[1:])
    if spec.objective == "regression":
        is_valid = has_shape and np.isfinite(targets).all()
        return None if is_valid else "need one finite number each as a target"
    if spec.objective in ("multi-label", "segmentation"):
        is_valid = has_shape and np.isin(targets, (0, 1)).all()
        return None if is_valid else f"need a 0 or a 1 for each of {len(spec.classes)} labels"
    if spec.objective == "survival":
        is_valid = has_shape and np.isfinite(targets).all() and (targets[:, 0] >= 0).all()
        is_valid = is_valid and np.isin(targets[:, 1], (0, 1)).all()
        return None if is_valid else "need their time, and a 0 or a 1 for the event"
    if not has_shape or targets.dtype.kind not in "iu":
        return "need one whole number each as a label"
    if count and not 0 <= targets.min() <= targets.max() < len(spec.classes):
        return f"have labels outside 0 to {len(spec.classes) - 1}"
    return None
