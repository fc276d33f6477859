"""One client's samples in a folder: what a simulated client and a site both read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from task.common.errors import DataError
from task.common.names import NAME_PATTERN
from task.common.storage import Tensor, checksum, write_atomically
from task.data.spec import DataSpec

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
"""A client id, site name or token. These become file names, so they cannot hold a path."""

MANIFEST = "client.json"
SAMPLES = "samples.safetensors"


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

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
    ) -> "ClientData":
        return cls(manifest, (inputs[train], labels[train]), (inputs[test], labels[test]))

    def label_counts(self) -> list[int]:
        """Count the training samples of each class."""
        counts = np.bincount(self.train[1], minlength=len(self.manifest.spec.classes))
        return [int(count) for count in counts]

    def fingerprint(self) -> str:
        return checksum(self._tensors(), {"client": self.manifest.client})

    def save(self, folder: Path, *, durable: bool = True) -> None:
        write_atomically(folder / SAMPLES, safetensors.numpy.save(self._tensors()), durable=durable)
        manifest = self.manifest.model_dump_json(indent=2, exclude_none=True) + "\n"
        write_atomically(folder / MANIFEST, manifest.encode(), durable=durable)

    @classmethod
    def load(cls, folder: Path) -> "ClientData":
        manifest, path = read_manifest(folder), folder / SAMPLES
        try:
            tensors = safetensors.numpy.load_file(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise DataError(f"Cannot read {path}: {error}.") from error
        parts = []
        for part in ("train", "test"):
            try:
                inputs, labels = tensors[f"{part}_inputs"], tensors[f"{part}_labels"]
            except KeyError as missing:
                raise DataError(f"{path} has no tensor {missing}.") from None
            if problem := _misfit(manifest.spec, inputs, labels):
                raise DataError(f"The {part} samples in {path} {problem}.")
            parts.append((inputs, labels.astype(np.int64)))
        return cls(manifest, *parts)

    def _tensors(self) -> dict[str, Tensor]:
        names = ("train_inputs", "train_labels", "test_inputs", "test_labels")
        return dict(zip(names, map(np.ascontiguousarray, (*self.train, *self.test)), strict=True))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror}. `novalayer partition` writes such folders."
        ) from error
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise DataError(f"{path} is not valid: {field} {first['msg']}.") from error


def _misfit(spec: DataSpec, inputs: Tensor, labels: Tensor) -> str | None:
    if inputs.shape[1:] != spec.input_shape:
        return f"have the shape {inputs.shape[1:]}, not {spec.input_shape}"
    if labels.shape != inputs.shape[:1] or labels.dtype.kind not in "iu":
        return "need one whole number each as a label"
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(spec.classes):
        return f"have labels outside 0 to {len(spec.classes) - 1}"
    if inputs.dtype.kind == "f" and not np.isfinite(inputs).all():
        return "hold values that are not finite"
    return None
