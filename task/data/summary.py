"""What a site tells the server about its data."""

from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from task.common import Tensor
from task.data.image_form import PixelSummary
from task.data.spec import DataSpec, FrozenModel, ObjectiveName, optional

ColumnKind = Literal["numeric", "categorical", "text", "id", "date", "empty"]

# A rarer value could point at a person, and there is little to learn from it.
FEWEST_ROWS = 3


class ColumnSummary(FrozenModel):
    name: str
    kind: ColumnKind
    count: NonNegativeInt = 0
    mean: float = 0.0
    variance: NonNegativeFloat = 0.0
    has_missing: bool = False
    counts_rows: bool = False
    categories: tuple[str, ...] = ()

    @classmethod
    def of_numbers(cls, name: str, values: Tensor, *, counts_rows: bool = False) -> Self:
        known = values[~np.isnan(values)] if np.isnan(values).any() else values
        if len(known) < FEWEST_ROWS:  # Their mean would give them away.
            return cls(name=name, kind="empty")
        return cls(
            name=name,
            kind="numeric",
            count=len(known),
            mean=float(known.mean()),
            variance=float(known.var()),
            has_missing=len(known) < len(values),
            counts_rows=counts_rows,
        )


class Summary(FrozenModel):
    """All that a site tells the server about its data, before the run."""

    kind: Literal["images", "arrays", "table", "prepared"]
    classes: tuple[str, ...] = ()
    shape: tuple[PositiveInt, ...] = ()
    """For images: the most channels, and the commonest height and width."""
    pixels: PixelSummary | None = None
    id_shape: tuple[PositiveInt, ...] = ()
    """A sample's shape, if the inputs are an array of whole numbers that could be ids."""
    columns: tuple[ColumnSummary, ...] = ()
    spec: DataSpec | None = None
    """Given for data that is already encoded."""
    objective: ObjectiveName = optional("classes")
    target: ColumnSummary | None = optional(None)
    """For regression."""
    has_events: bool = optional(False)
    """For survival."""
