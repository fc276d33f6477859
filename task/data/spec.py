"""How samples become a model's inputs, which all the clients of a run agree on."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from task.common import Tensor, list_few
from task.common.names import value_key
from task.data.lazy import Inputs, LazyArray

MAX_CLASSES = 10_000
MOST_LISTED = 40
"""How many columns a message names. A wrong guess is seen only where its column is."""

_YES = ("1", "true", "yes", "y", "t", "positive", "pos")
_NO = ("0", "-1", "false", "no", "n", "f", "negative", "neg")

ObjectiveName = Literal["classes", "regression", "multi-label", "survival"]


def optional(default: object) -> Any:
    """Declare a field that files leave out while it has its default."""
    return Field(default, exclude_if=lambda value: value == default)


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


class Resize(FrozenModel):
    """Scale an image's shorter side to `side`, and cut the input out of its centre."""

    side: PositiveInt
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    squash: bool = False
    """Whether both sides are scaled to `side`."""
    round_down: bool = optional(False)
    """Whether half an odd margin is rounded down, and not to even. Only stored files have it."""


class DataSpec(FrozenModel):
    """The classes and the encoding of a run's data. It holds no sample."""

    name: str | None = None
    """The named data set that the samples come from, which brings its own defaults."""
    kind: Literal["images", "arrays", "features", "tokens", "ids", "task"] = "images"
    """A table becomes `features`, a vector of numbers, or `tokens`, a list of word ids. `ids`
    are whole numbers that reach the model as they are. `task` is what a user's task loads."""
    input_shape: tuple[PositiveInt, ...] = Field(min_length=1)
    classes: tuple[str, ...] = Field(max_length=MAX_CLASSES)
    """The classes, or the labels of `multi-label`. The other objectives have none."""
    pixel_max: PositiveInt | None = None
    """Pixels from 0 to this value are scaled to [-1, 1]. `None` leaves the inputs as they are."""
    columns: tuple[Column, ...] = ()
    objective: ObjectiveName = optional("classes")
    target: Column | None = optional(None)
    """For regression: the model learns (value - mean) / scale."""
    positive_class: str | None = optional(None)
    """As it is spelled in `classes`. Without it, only a yes beside a no is positive."""
    pixel_mean: tuple[float, ...] = optional(())
    pixel_std: tuple[PositiveFloat, ...] = optional(())
    """If given, each channel becomes (pixel / pixel_max - mean) / std, and not [-1, 1]."""
    pixel_range: tuple[float, float] | None = optional(None)
    """The values of 16-bit and floating-point images that become 0 and `pixel_max`."""
    resize: Resize | None = optional(None)
    """A timm model's own way to its input size."""
    processor: str | None = optional(None)
    """The configuration, as JSON, of the transformers image processor that makes the inputs."""
    tokenizer: str | None = optional(None)
    """The pretrained model whose tokenizer makes the `tokens`."""
    pads_left: bool = optional(False)
    """Whether the padding comes before those tokens."""
    revision: int = optional(1)
    """The rules by which the run reads and splits its data. See `samples.REVISION`."""

    @model_validator(mode="after")
    def _has_what_its_objective_needs(self) -> Self:
        fewest = {"classes": 2, "multi-label": 1}.get(self.objective, 0)
        if len(self.classes) < fewest and self.kind != "task":
            raise ValueError(f"classes must hold {fewest} names at least")
        if (self.target is None) == (self.objective == "regression"):
            raise ValueError("a target is given for regression, and only for that")
        if self.positive_class not in (None, *self.classes):
            raise ValueError("positive_class is not among the classes")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("pixel_range must go from a lower to a higher value")
        return self

    @property
    def outputs(self) -> int:
        """How many numbers the model gives for one sample."""
        return len(self.classes) or 1

    @property
    def positive(self) -> int | None:
        """The index of the class that sensitivity and specificity are about."""
        if self.positive_class is not None:
            return self.classes.index(self.positive_class)
        if self.objective != "classes" or len(self.classes) != 2:
            return None
        keys = [value_key(name) for name in self.classes]
        return next((i for i in (0, 1) if keys[i] in _YES and keys[1 - i] in _NO), None)

    @property
    def has_own_inputs(self) -> bool:
        """Whether the inputs are prepared in a pretrained model's own way."""
        return bool(self.tokenizer or self.resize or self.processor)

    @property
    def pixel_type(self) -> np.dtype:
        """How an image's values are stored."""
        return np.dtype(np.float32 if self.pixel_range or self.processor else np.uint8)

    def model_inputs(self, stored: Inputs) -> Any:
        if isinstance(stored, LazyArray):
            return stored.map(self.model_inputs)
        if self.kind in ("tokens", "ids"):
            return stored.astype(np.int64)
        if self.pixel_max is None or self.processor:
            return stored
        if self.pixel_mean:
            mean, std = np.array([self.pixel_mean, self.pixel_std], np.float32)[..., None, None]
            return (stored.astype(np.float32) / np.float32(self.pixel_max) - mean) / std
        return stored.astype(np.float32) / np.float32(self.pixel_max / 2) - np.float32(1)

    def blank_inputs(self, count: int) -> Tensor:
        blank: Tensor = self.model_inputs(np.zeros((count, *self.input_shape), np.float32))
        return blank

    def blank_targets(self, count: int) -> Tensor:
        """Return targets in the form in which they are stored, and reach the loss.

        A class is an index. A regression's target is standardised, and a multi-label one holds a
        0 or a 1 for each label. A survival target is its time, and then 1 for an event or 0 if
        censored. Revision 1 has the time's rank within its file.
        """
        if self.objective == "survival":
            return np.ones((count, 2), np.float64 if self.revision > 1 else np.int64)
        if self.objective == "multi-label":
            return np.zeros((count, len(self.classes)), np.float32)
        return np.zeros(count, np.int64 if self.objective == "classes" else np.float32)

    def sentence(self) -> str:
        """Say how the data was understood, so that a wrong guess is seen."""
        if self.kind == "task":
            return "The task loads the data."
        parts = []
        for kind in dict.fromkeys(column.kind for column in self.columns):
            names = [column.name for column in self.columns if column.kind == kind]
            parts.append(f"{kind.capitalize()} columns: {list_few(names, MOST_LISTED)}.")
        inputs = " ".join(parts) or f"{self.kind.capitalize()} of the shape {self.input_shape}."
        if self.pixel_range:
            inputs += " {:g} is black, and {:g} is white.".format(*self.pixel_range)
        return f"{self._goal()} {inputs}"

    def _goal(self) -> str:
        if self.target:
            spread = f"mean {self.target.mean:.4g}, standard deviation {self.target.scale:.4g}"
            return f"Regression on {self.target.name} ({spread})."
        if self.objective == "survival":
            return "Survival, with Cox's model."
        if self.objective == "multi-label":
            return f"Multi-label, with {len(self.classes)} labels: {list_few(self.classes)}."
        named = f"{len(self.classes)} classes: {list_few(self.classes)}."
        if self.positive is None:
            return named
        return f"{named} The positive class is {self.classes[self.positive]}."

    def difference(self, other: "DataSpec") -> str | None:
        """Say how `other` differs from this, or return `None`."""
        for field in type(self).model_fields:
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours != theirs:
                return f"its {field} is {str(theirs)[:200]}, but the run's is {str(ours)[:200]}"
        return None
