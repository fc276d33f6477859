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
    codes: tuple[float, ...] = optional(())
    """Values far outside the rest, which probably stand for missing."""
    gives_label: bool = optional(False)
    is_withheld: bool = optional(False)
    """Whether it names no category, because it has many values and its holder did not list it."""

    @classmethod
    def of_numbers(
        cls, name: str, values: Tensor, fewest: int = FEWEST_ROWS, people: Tensor | None = None
    ) -> Self:
        """Summarise numbers, so that nothing tells of fewer than `fewest` of the `people`."""
        is_missing = np.isnan(values)
        missing = share_of(is_missing, fewest, people)
        has_missing = bool(is_missing.any())
        if count_people(people, np.flatnonzero(~is_missing)) < fewest:
            return cls(name=name, kind="empty")  # Their mean would give them away.
        if missing:
            values, people = values[~is_missing], None if people is None else people[~is_missing]
        elif has_missing:  # The count would tell how few they are.
            values = np.where(is_missing, np.nanquantile(values, 0.5, method="lower"), values)
        told = _without_small_cells(values, fewest, people)
        if told is None:
            return cls(name=name, kind="empty")
        return cls(
            name=name,
            kind="numeric",
            count=len(told),
            mean=float(told.mean()),
            variance=float(told.var()),
            has_missing=has_missing,
            missing=missing,
        )


def _without_small_cells(values: Tensor, fewest: int, people: Tensor | None) -> Tensor | None:
    """Give the commonest value to those few whose number the mean and variance would reveal.

    These are the holders of a rare value among up to three, or all who differ from the commonest.
    Return `None` if every one of up to three recurring values is rare.
    """
    found, counts = np.unique(values, return_counts=True)
    usual = found[counts.argmax()]
    if count_people(people, np.flatnonzero(values == usual)) < fewest:
        return None if len(found) <= 3 < len(values) else values
    cells = [values == value for value in found] if len(found) <= 3 else [values != usual]
    for is_in in cells:
        if count_people(people, np.flatnonzero(is_in)) < fewest:
            values = np.where(is_in, usual, values)
    return values


def count_people(people: Tensor | None, rows: Tensor) -> int:
    """Count the people behind some rows. Without `people`, each row is one."""
    return len(rows) if people is None else len(np.unique(people[rows]))


def share_of(is_in: Tensor, fewest: int, people: Tensor | None = None) -> float:
    """Return the marked rows' share, to two places. One of under `fewest` people becomes 0 or 1."""
    if count_people(people, np.flatnonzero(is_in)) < fewest:
        return 0.0
    if count_people(people, np.flatnonzero(~is_in)) < fewest:
        return 1.0
    return min(max(round(float(is_in.mean()), 2), 0.01), 0.99)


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
    """How many it trains on. This and the rest are only for the checks."""
    scorable: tuple[str, ...] | None = optional(None)
    """The classes that are not too rare to be scored. `None` where that does not apply."""
    people_by: str = optional("")
    """What tells whose each sample is, where people have several."""
    has_copies: bool = optional(False)
    """Whether identical samples were found, and kept on one side of the split."""
