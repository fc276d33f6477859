"""What a site tells the server about its data."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from task.common import Tensor
from task.data.image_form import PixelSummary
from task.data.spec import DataSpec, FrozenModel, ObjectiveName, optional

ColumnKind = Literal["numeric", "categorical", "text", "id", "date", "empty"]

# A rarer value could point at a person, and there is little to learn from it.
FEWEST_ROWS = 3
FEWEST_TO_SCORE = 5
EVENT = "event"
"""What survival has in place of a class."""

Share = Annotated[float, Field(ge=0, le=1)]


class ColumnSummary(FrozenModel):
    name: str
    kind: ColumnKind
    count: NonNegativeInt = 0
    mean: float = 0.0
    variance: NonNegativeFloat = 0.0
    has_missing: bool = False
    counts_rows: bool = False
    categories: tuple[str, ...] = ()
    missing: Share = optional(0.0)
    """This and the next three are only for the checks."""
    common: dict[str, Share] = optional({})
    """The categories that a tenth of the rows have, with their shares rounded down to tenths."""
    recurs: bool = optional(False)
    """Whether this identifier has values among both the training and the held-out rows."""
    gives_label: bool = optional(False)

    @classmethod
    def of_numbers(
        cls, name: str, values: Tensor, fewest: int = FEWEST_ROWS, *, counts_rows: bool = False
    ) -> Self:
        known = values[~np.isnan(values)] if np.isnan(values).any() else values
        if len(known) < fewest:  # Their mean would give them away.
            return cls(name=name, kind="empty")
        return cls(
            name=name,
            kind="numeric",
            count=len(known),
            mean=float(known.mean()),
            variance=float(known.var()),
            has_missing=len(known) < len(values),
            counts_rows=counts_rows,
            missing=share_of(len(values) - len(known), len(values), fewest),
        )


def share_of(count: int, total: int, fewest: int) -> float:
    """Return a share to two places. One that would tell of under `fewest` rows becomes 0 or 1."""
    if count < fewest:
        return 0.0
    return 1.0 if total - count < fewest else min(max(round(count / total, 2), 0.01), 0.99)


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
    rows: NonNegativeInt = optional(0)
    """How many it trains on. This and the next two are only for the checks."""
    scorable: tuple[str, ...] | None = optional(None)
    """The classes that are not too rare to be scored. `None` where that does not apply."""
    duplicates: Share = optional(0.0)
    """The share of held-out rows that are copies of training rows, if chance cannot explain it."""
