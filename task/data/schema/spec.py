"""`DataSpec`: how samples become a model's inputs and targets, for all the clients of a run."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from task.common import Tensor, list_few
from task.common.lazy import Inputs, LazyArray
from task.common.names import NO, YES, value_key
from task.common.records import FrozenModel, optional
from task.config.data_settings import Modality, ObjectiveName, Purpose
from task.data.schema.revisions import rules_of

MAX_CLASSES = 10_000
MAX_STRUCTURES = 255
MAX_LISTED_COLUMNS = 40
"""How many columns a message names. It is high, so that a user can spot a misread column."""
ModalitySource = Literal["the setting modality", "the DICOM headers", "dataset.json", "the values"]

_POSITIVE = (*YES, "positive", "pos")
_NEGATIVE = (*NO, "-1", "negative", "neg")


class Column(FrozenModel):
    """The encoding of one column of a table.

    A number becomes (value - mean) / scale, a category is one-hot, and a text's words are hashed.
    """

    name: str
    kind: Literal["numeric", "categorical", "text"]
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    flags_missing: bool = False
    """Whether a second input marks the rows in which this number is missing."""
    categories: tuple[str, ...] = ()
    title: str = optional("")
    """The name as the table spells it. Only a study's columns and subgroups have it."""
    levels: tuple[str, ...] = optional(())
    """Likewise the `categories`, which are then in alphabetical order, and numbers by value."""


class Resize(FrozenModel):
    """A resizing that scales an image's shorter side to `side`, and then crops its centre."""

    side: PositiveInt
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    squash: bool = False
    """Whether both sides are scaled to `side`."""
    round_down: bool = optional(False)
    """Whether half an odd margin is rounded down, and not to even. Only stored specs set it."""


class ScanEncoding(FrozenModel):
    """How medical scans are resampled and scaled, and what the values of their masks mean."""

    modalities: tuple[Modality, ...] = Field(min_length=1)
    """Of each channel."""
    modality_source: ModalitySource
    ct_scales: tuple[tuple[float, PositiveFloat] | None, ...]
    """For each CT channel, a mean and a deviation in Hounsfield units. Others use each scan's."""
    spacing: tuple[PositiveFloat, ...] = ()
    """The millimetres between voxels. Without it, a scan keeps its own."""
    structures: tuple[tuple[Annotated[int, Field(ge=0, lt=2**16)], ...], ...] = ()
    """For segmentation: the values that each class has in the masks."""

    @property
    def mask_values(self) -> tuple[int, ...]:
        """The value that stands for each class in a predicted mask."""
        return tuple(values[0] for values in self.structures)

    def sentence(self) -> str:
        """Say what the scans were taken for, and how they are scaled."""
        scales = [
            "scaled by a mean of {:g} and a deviation of {:g} HU".format(*scale)
            if scale
            else "scaled for each scan"
            for scale in self.ct_scales
        ]
        channels = dict.fromkeys(map("{}, {}".format, self.modalities, scales))
        spacing = " by ".join(f"{step:g}" for step in self.spacing)
        text = f"The modality, from {self.modality_source}, is {'; '.join(channels)}."
        return text + (f" The spacing is {spacing} mm." if spacing else "")


class DataSpec(FrozenModel):
    """The objective, the classes and the input encoding of a run's data.

    Inputs are stored compactly, such as pixels in one byte each. `model_inputs` converts them.

    >>> spec = DataSpec(input_shape=(1, 1, 2), classes=("no", "yes"), pixel_max=255)
    >>> spec.model_inputs(np.array([[[[0, 255]]]], np.uint8)).ravel().tolist()
    [-1.0, 1.0]
    >>> spec.sentence()
    '2 classes: no, yes. The positive class is yes. Images of the shape (1, 1, 2).'
    """

    name: str | None = None
    """The named data set that the samples come from, which brings its own defaults."""
    kind: Literal["images", "arrays", "features", "tokens", "ids", "task", "scans"] = "images"
    """A table becomes `features`, a vector of numbers, or `tokens`, a list of word ids. `ids`
    are whole numbers that reach the model as they are. `task` is what a user's task loads.
    `scans` are volumes, or anything that is segmented, and `input_shape` is then a patch's."""
    input_shape: tuple[PositiveInt, ...] = Field(min_length=1)
    classes: tuple[str, ...] = Field(max_length=MAX_CLASSES)
    """The classes, the labels of `multi-label`, or the background and then the structures."""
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
    """How a timm model brings images to its input size."""
    processor: str | None = optional(None)
    """The configuration, as JSON, of the transformers image processor that makes the inputs."""
    tokenizer: str | None = optional(None)
    """The pretrained model whose tokenizer makes the `tokens`."""
    pads_left: bool = optional(False)
    """Whether the padding comes before those tokens."""
    revision: int = optional(1)
    """The version of the rules by which the run reads and splits its data. See `rules_of`."""
    purpose: Purpose = optional("training")
    subgroups: tuple[Column, ...] = optional(())
    """The columns by whose levels scores or descriptions are divided."""
    entry_column: str = optional("")
    patient_column: str = optional("")
    """For a study: the patient id, if it recurs at some site."""
    label_title: str = optional("")
    time_title: str = optional("")
    """For a study: the names of the label's and the time's columns, as a table spells them."""
    scans: ScanEncoding | None = optional(None)
    """Given for the kind `scans`, and for `images` that are single slices or radiographs."""

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        fewest = {"classes": 2, "multi-label": 1}.get(self.objective, 0)
        if len(self.classes) < fewest and self.kind != "task" and self.purpose != "description":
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
        """The index of the class that sensitivity and specificity are about, if there is one."""
        if self.positive_class is not None:
            return self.classes.index(self.positive_class)
        if self.objective != "classes" or len(self.classes) != 2:
            return None
        keys = [value_key(name) for name in self.classes]
        return next((i for i in (0, 1) if keys[i] in _POSITIVE and keys[1 - i] in _NEGATIVE), None)

    @property
    def has_own_inputs(self) -> bool:
        """Whether a pretrained model's own preprocessing makes the inputs."""
        return bool(self.tokenizer or self.resize or self.processor)

    @property
    def has_raw_rows(self) -> bool:
        """Whether the clients keep their rows in their own units too."""
        return self.purpose != "training" or bool(self.subgroups)

    @property
    def pixel_type(self) -> np.dtype:
        """The dtype in which images are stored."""
        return np.dtype(np.float32 if self.pixel_range or self.processor else np.uint8)

    def model_inputs(self, stored: Inputs) -> Any:
        """Convert stored inputs to what a model takes. Lazy inputs stay lazy."""
        if isinstance(stored, LazyArray):
            return stored.map(self.model_inputs)
        if self.kind in ("tokens", "ids"):
            return stored.astype(np.int64)
        if self.pixel_max is None or self.processor:
            return stored
        if self.pixel_mean:
            mean, std = np.array([self.pixel_mean, self.pixel_std], np.float32)[..., None, None]
            return (stored.astype(np.float32) / np.float32(self.pixel_max) - mean) / std
        scaled = np.divide(stored, np.float32(self.pixel_max / 2), dtype=np.float32)
        return np.subtract(scaled, np.float32(1), out=scaled)

    def blank_inputs(self, count: int) -> Tensor:
        """Return `count` placeholder inputs, to try a model on without any data."""
        blank: Tensor = self.model_inputs(np.zeros((count, *self.input_shape), np.float32))
        return blank

    def blank_targets(self, count: int) -> Tensor:
        """Return `count` placeholder targets, of the shape and dtype that real ones have.

        A class is an index. A regression's target is standardised, and a multi-label one holds a
        0 or a 1 for each label. A survival target is its time, and then 1 for an event or 0 if
        censored. With `entry_column`, its entry time follows. Revision 1 has the time's rank
        within its file. For segmentation, it marks the classes in a mask, which is with its scan.
        """
        if self.objective == "survival":
            are_ranks = rules_of(self.revision).ranks_survival_times
            row = [1, 1, 0] if self.entry_column else [1, 1]
            return np.tile(np.array(row, np.int64 if are_ranks else np.float64), (count, 1))
        if self.objective in ("multi-label", "segmentation"):
            return np.zeros((count, len(self.classes)), np.float32)
        return np.zeros(count, np.int64 if self.objective == "classes" else np.float32)

    def sentence(self) -> str:
        """Describe how the data was understood, so that a user can spot a wrong guess."""
        if self.kind == "task":
            return "The task loads the data."
        if self.purpose == "description":
            return self._describe_inputs()
        return f"{self._describe_objective()} {self._describe_inputs()}"

    def difference(self, other: "DataSpec") -> str | None:
        """Describe the first field in which `other` differs from this, or return `None`."""
        for field in type(self).model_fields:
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours != theirs:
                return f"its {field} is {str(theirs)[:200]}, but the run's is {str(ours)[:200]}"
        return None

    def _describe_objective(self) -> str:
        if self.target:
            spread = f"mean {self.target.mean:.4g}, standard deviation {self.target.scale:.4g}"
            return f"Regression on {self.target.name} ({spread})."
        if self.objective == "survival":
            return "Survival, with Cox's model."
        if self.objective == "segmentation":
            structures = list_few(self.classes[1:])
            if all(map(str.isdecimal, self.classes[1:])):
                return f"Segmentation of the masks' values {structures}, which label-map can name."
            return f"Segmentation of {structures}."
        if self.objective == "multi-label":
            return f"Multi-label, with {len(self.classes)} labels: {list_few(self.classes)}."
        classes = f"{len(self.classes)} classes: {list_few(self.classes)}."
        if self.positive is None:
            return classes
        return f"{classes} The positive class is {self.classes[self.positive]}."

    def _describe_inputs(self) -> str:
        parts = []
        for kind in dict.fromkeys(column.kind for column in self.columns):
            names = [column.name for column in self.columns if column.kind == kind]
            parts.append(f"{kind.capitalize()} columns: {list_few(names, MAX_LISTED_COLUMNS)}.")
        text = " ".join(parts) or f"{self.kind.capitalize()} of the shape {self.input_shape}."
        if self.scans:
            patches = f"Patches of the shape {self.input_shape}."
            return (
                f"{patches if self.objective == 'segmentation' else text} {self.scans.sentence()}"
            )
        if self.pixel_range:
            text += " {:g} is black, and {:g} is white.".format(*self.pixel_range)
        return text
