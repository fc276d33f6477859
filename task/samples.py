"""Labelled samples as they are stored, and what a model needs to know about them."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from task.storage import Tensor


class DataSpec(BaseModel):
    """What every client of a run must agree on. It holds no sample."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str | None = None
    """The named data set that the samples come from, which brings its own defaults."""
    input_shape: tuple[PositiveInt, ...] = Field(min_length=1)
    classes: tuple[str, ...] = Field(min_length=2)
    pixel_max: PositiveInt | None = None
    """Pixels from 0 to this value are scaled to [-1, 1]. `None` leaves the inputs as they are."""

    def model_inputs(self, stored: Tensor) -> Tensor:
        if self.pixel_max is None:
            return stored
        return stored.astype(np.float32) / np.float32(self.pixel_max / 2) - np.float32(1)

    def difference(self, other: "DataSpec") -> str | None:
        """Say how `other` differs from this, or return `None`."""
        for field in type(self).model_fields:
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours != theirs:
                return f"its {field} is {theirs}, but the run's is {ours}"
        return None


@dataclass(frozen=True, eq=False)
class Dataset:
    spec: DataSpec
    inputs: Tensor
    labels: Tensor
    """Indices into `spec.classes`."""
