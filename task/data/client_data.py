"""One client's samples in a folder: what `novalayer partition` writes, and a site reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import StringConstraints, ValidationError

from task.common import DataError
from task.common.names import NAME_PATTERN
from task.common.storage import Tensor, Tensors, checksum, write_atomically
from task.data.spec import DataSpec, FrozenModel

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
"""A client id, site name or token. These become file names, so they cannot hold a path."""

MANIFEST = "client.json"
SAMPLES = "samples.safetensors"


class Manifest(FrozenModel):
    format: Literal[1] = 1
    client: Name | None = None
    """The client id. Without it, a site goes by its own name."""
    spec: DataSpec


@dataclass(frozen=True, eq=False)
class ClientData:
    manifest: Manifest
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]

    @classmethod
    def of_rows(
        cls, manifest: Manifest, inputs: Tensor, labels: Tensor, train: Tensor, test: Tensor
    ) -> Self:
        return cls(manifest, (inputs[train], labels[train]), (inputs[test], labels[test]))

    def label_counts(self) -> list[int]:
        """Count the training samples of each class."""
        counts = np.bincount(self.train[1], minlength=len(self.manifest.spec.classes))
        return [int(count) for count in counts]

    def fingerprint(self) -> str:
        return checksum(self.tensors(), {"client": self.manifest.client})

    def save(self, folder: Path, *, durable: bool = True) -> None:
        write_atomically(folder / SAMPLES, safetensors.numpy.save(self.tensors()), durable=durable)
        manifest = self.manifest.model_dump_json(indent=2, exclude_none=True) + "\n"
        write_atomically(folder / MANIFEST, manifest.encode(), durable=durable)

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        path = folder / SAMPLES
        try:
            return cls.of_tensors(manifest, safetensors.numpy.load_file(path), path)
        except (OSError, safetensors.SafetensorError) as error:
            raise DataError(f"Cannot read {path}: {error}.") from error
        except KeyError as missing:
            raise DataError(f"{path} has no tensor {missing}.") from None

    @classmethod
    def of_tensors(cls, manifest: Manifest, tensors: Tensors, path: Path) -> Self:
        train, test = (_checked_part(tensors, p, manifest.spec, path) for p in ("train", "test"))
        return cls(manifest, train, test)

    def tensors(self) -> Tensors:
        names = ("train_inputs", "train_labels", "test_inputs", "test_labels")
        return dict(zip(names, map(np.ascontiguousarray, (*self.train, *self.test)), strict=True))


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


def _checked_part(tensors: Tensors, part: str, spec: DataSpec, path: Path) -> tuple[Tensor, Tensor]:
    inputs, labels = tensors[f"{part}_inputs"], tensors[f"{part}_labels"]
    samples = f"The {part} samples in {path}"
    if inputs.shape[1:] != spec.input_shape:
        raise DataError(f"{samples} have the shape {inputs.shape[1:]}, not {spec.input_shape}.")
    if labels.shape != inputs.shape[:1] or labels.dtype.kind not in "iu":
        raise DataError(f"{samples} need one whole number each as a label.")
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(spec.classes):
        raise DataError(f"{samples} have labels outside 0 to {len(spec.classes) - 1}.")
    if inputs.dtype.kind == "f" and not np.isfinite(inputs).all():
        raise DataError(f"{samples} hold values that are not finite.")
    return inputs, labels.astype(np.int64)
