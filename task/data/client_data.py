"""One client's samples in a folder: what `novalayer partition` writes, and a site reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import StringConstraints, ValidationError

from task.common import DataError
from task.common.names import NAME_PATTERN
from task.common.storage import Tensor, Tensors, checksum, write_atomically
from task.data import lazy_images
from task.data.lazy import Inputs, LazyArray, concatenate
from task.data.prepared import Prepared, refit
from task.data.spec import DataSpec, FrozenModel

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
"""A client id, site name or token. These become file names, so they cannot hold a path."""

MANIFEST = "client.json"
SAMPLES = "samples.safetensors"
_RANKS = "ranks"
_PEOPLE = ("train_people", "test_people")


class Manifest(FrozenModel):
    format: Literal[1] = 1
    client: Name | None = None
    """The client id. Without it, a site goes by its own name."""
    spec: DataSpec


@dataclass(frozen=True, eq=False)
class ClientData:
    """Each part holds stored inputs, and targets in the form of `DataSpec.blank_targets`."""

    manifest: Manifest
    train: tuple[Inputs, Tensor]
    test: tuple[Inputs, Tensor]
    ranks: Tensor | None = None
    """Of the training samples, where validation must keep groups whole or take the latest."""
    people: tuple[Tensor, Tensor] | None = None
    """The person behind each training and each test sample, as a number, where people recur."""

    @classmethod
    def of_rows(
        cls,
        manifest: Manifest,
        inputs: Inputs,
        labels: Tensor,
        train: Tensor,
        test: Tensor,
        ranks: Tensor | None = None,
        people: Tensor | None = None,
    ) -> Self:
        parts = (inputs[train], labels[train]), (inputs[test], labels[test])
        own = None if people is None else (people[train], people[test])
        return cls(manifest, *parts, ranks, own)

    def for_spec(self, spec: DataSpec) -> Self:
        """Return the samples as a run with `spec` needs them, or raise `RefusalError`."""
        own = self.manifest.spec
        if spec == own:
            return self
        train, test = ((refit(x, own, spec), y) for x, y in (self.train, self.test))
        manifest = self.manifest.model_copy(update={"spec": spec})
        return replace(self, manifest=manifest, train=train, test=test)

    def as_samples(self) -> Prepared:
        inputs = concatenate([self.train[0], self.test[0]])
        targets = np.concatenate([self.train[1], self.test[1]])
        samples = Prepared(self.manifest.spec, inputs, targets, len(self.train[1]))
        if self.ranks is not None:
            latest = np.full(len(self.test[1]), self.ranks.max(initial=0) + 1)
            samples.times = np.concatenate([self.ranks, latest])
        samples.people = np.concatenate(self.people) if self.people else None
        return samples

    def label_counts(self) -> list[int]:
        """Count the training samples of each class or label. Other objectives have neither."""
        spec, targets = self.manifest.spec, self.train[1]
        if spec.objective == "multi-label":
            return [int(count) for count in np.count_nonzero(targets, axis=0)]
        if spec.objective == "classes":
            return [int(count) for count in np.bincount(targets, minlength=len(spec.classes))]
        return []

    def fingerprint(self) -> str:
        """Depend on the samples, and not on where their files are."""
        tensors = self._tensors(lazy_images.content)
        return checksum(tensors, {"client": self.manifest.client})

    def save(self, folder: Path, *, durable: bool = True, linked: bool = False) -> None:
        """Write a folder that holds all it needs, unless it may be `linked` to image files."""
        data = self
        if not linked:
            train, test = (
                (lazy_images.copied(x, folder, durable), y) for x, y in (self.train, self.test)
            )
            data = replace(self, train=train, test=test)
        write_atomically(folder / SAMPLES, safetensors.numpy.save(data.tensors()), durable=durable)
        manifest = self.manifest.model_dump_json(indent=2, exclude_none=True) + "\n"
        write_atomically(folder / MANIFEST, manifest.encode(), durable=durable)

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        path = folder / SAMPLES
        try:
            return cls.of_tensors(manifest, safetensors.numpy.load_file(path), path)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise DataError(f"Cannot read {path}: {error}.") from error
        except KeyError as missing:
            raise DataError(f"{path} has no tensor {missing}.") from None

    @classmethod
    def of_tensors(cls, manifest: Manifest, tensors: Tensors, path: Path) -> Self:
        train, test = (_checked_part(tensors, p, manifest.spec, path) for p in ("train", "test"))
        ranks = tensors.get(_RANKS)
        if ranks is not None and (ranks.shape != (len(train[1]),) or ranks.dtype.kind != "i"):
            raise DataError(f"{_RANKS} in {path} needs one whole number for each training sample.")
        people = None
        if _PEOPLE[0] in tensors:
            people = tensors[_PEOPLE[0]], tensors[_PEOPLE[1]]
            for name, own, (_, targets) in zip(_PEOPLE, people, (train, test), strict=True):
                if own.shape != (len(targets),) or own.dtype.kind != "i":
                    raise DataError(f"{name} in {path} needs one whole number for each sample.")
        return cls(manifest, train, test, ranks, people)

    def tensors(self) -> Tensors:
        """Of images that are read as needed, these hold only what they are read from."""
        people = dict(zip(_PEOPLE, self.people, strict=True)) if self.people else {}
        return self._tensors(lazy_images.stored) | people

    def _tensors(self, describe: Callable[[Inputs], Tensors]) -> Tensors:
        ranks = {} if self.ranks is None else {_RANKS: self.ranks}
        return ranks | {
            f"{part}_{name}": np.ascontiguousarray(tensor)
            for part, (inputs, targets) in (("train", self.train), ("test", self.test))
            for name, tensor in (describe(inputs) | {"labels": targets}).items()
        }


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        advice = "`novalayer partition` writes such folders."
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise DataError(f"{path} is not valid: {field} {first['msg']}.") from error


def _checked_part(tensors: Tensors, part: str, spec: DataSpec, path: Path) -> tuple[Inputs, Tensor]:
    own = {name.removeprefix(f"{part}_"): tensor for name, tensor in tensors.items()}
    inputs = lazy_images.restored(own, spec, path.parent)
    if inputs is None:
        inputs = tensors[f"{part}_inputs"]
    targets = tensors[f"{part}_labels"]
    samples = f"The {part} samples in {path}"
    if inputs.shape[1:] != spec.input_shape:
        raise DataError(f"{samples} have the shape {inputs.shape[1:]}, not {spec.input_shape}.")
    fault = _fault_in(targets, len(inputs), spec)
    if fault:
        raise DataError(f"{samples} {fault}.")
    values = inputs.keys if isinstance(inputs, LazyArray) else inputs
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DataError(f"{samples} hold values that are not finite.")
    return inputs, targets.astype(spec.blank_targets(0).dtype)


def _fault_in(targets: Tensor, count: int, spec: DataSpec) -> str | None:
    fits = targets.shape == (count, *spec.blank_targets(0).shape[1:])
    is_whole = targets.dtype.kind in "iu"
    if spec.objective == "regression":
        is_right = fits and np.isfinite(targets).all()
        return None if is_right else "need one finite number each as a target"
    if spec.objective == "multi-label":
        is_right = fits and np.isin(targets, (0, 1)).all()
        return None if is_right else f"need a 0 or a 1 for each of {len(spec.classes)} labels"
    if spec.objective == "survival":
        is_right = fits and np.isfinite(targets).all() and (targets >= 0).all()
        is_right = is_right and np.isin(targets[:, 1], (0, 1)).all()
        return None if is_right else "need their time, and a 0 or a 1 for the event"
    if not (fits and is_whole):
        return "need one whole number each as a label"
    if count and not 0 <= targets.min() <= targets.max() < len(spec.classes):
        return f"have labels outside 0 to {len(spec.classes) - 1}"
    return None
