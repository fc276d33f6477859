"""How samples become a model's inputs, which all the clients of a run agree on."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from task.common import Tensor, list_few

MAX_CLASSES = 10_000


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Column(FrozenModel):
    name: str
    kind: Literal["numeric", "categorical", "text"]
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    flags_missing: bool = False
    """Whether a second input marks the rows in which this number is missing."""
    categories: tuple[str, ...] = ()


class DataSpec(FrozenModel):
    """The classes and the encoding of a run's data. It holds no sample."""

    name: str | None = None
    """The named data set that the samples come from, which brings its own defaults."""
    kind: Literal["images", "arrays", "features", "tokens"] = "images"
    """A table becomes `features`, a vector of numbers, or `tokens`, a list of word ids."""
    input_shape: tuple[PositiveInt, ...] = Field(min_length=1)
    classes: tuple[str, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    pixel_max: PositiveInt | None = None
    """Pixels from 0 to this value are scaled to [-1, 1]. `None` leaves the inputs as they are."""
    columns: tuple[Column, ...] = ()

    def model_inputs(self, stored: Tensor) -> Tensor:
        if self.kind == "tokens":
            return stored.astype(np.int64)
        if self.pixel_max is None:
            return stored
        return stored.astype(np.float32) / np.float32(self.pixel_max / 2) - np.float32(1)

    def blank_inputs(self, count: int) -> Tensor:
        return self.model_inputs(np.zeros((count, *self.input_shape), np.float32))

    def sentence(self) -> str:
        """Say how the data was understood, so that a wrong guess is seen."""
        parts = []
        for kind in dict.fromkeys(column.kind for column in self.columns):
            names = [column.name for column in self.columns if column.kind == kind]
            parts.append(f"{kind.capitalize()} columns: {list_few(names)}.")
        inputs = " ".join(parts) or f"{self.kind.capitalize()} of the shape {self.input_shape}."
        return f"{len(self.classes)} classes: {list_few(self.classes)}. {inputs}"

    def difference(self, other: "DataSpec") -> str | None:
        """Say how `other` differs from this, or return `None`."""
        for field in type(self).model_fields:
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours != theirs:
                return f"its {field} is {str(theirs)[:200]}, but the run's is {str(ours)[:200]}"
        return None
