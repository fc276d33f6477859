"""The runs of a comparison, as plain data that can be read without anyone's code."""

import re
from dataclasses import dataclass
from typing import Any

from strategies.settings.schema import AUTO


@dataclass(frozen=True)
class Cell:
    """One line of the table: an algorithm or a variant, at one point of the sweep."""

    contestant: str
    swept: dict[str, Any]
    """The swept settings that it has a use for."""
    settings: dict[str, Any]

    @property
    def label(self) -> str:
        return " ".join([self.contestant, *(f"{n}={value}" for n, value in self.swept.items())])

    @property
    def rounds(self) -> int | None:
        """`None` leaves them to the data's default."""
        given = self.settings.get("rounds", AUTO)
        return None if given == AUTO else int(float(given))

    def run_name(self, seed: int) -> str:
        return re.sub(r"[^\w.=-]+", "_", self.label).lstrip(".") + f"-seed{seed}"


@dataclass(frozen=True)
class Schedule:
    cells: list[Cell]
    seeds: list[int]
    baseline: str

    @property
    def jobs(self) -> list[tuple[Cell, int]]:
        """Seed by seed, so that an interrupted comparison has whole pairs."""
        return [(cell, seed) for seed in self.seeds for cell in self.cells]

    @property
    def has_one_contestant(self) -> bool:
        return len({cell.contestant for cell in self.cells}) == 1

    def counterpart(self, cell: Cell, contestant: str) -> Cell | None:
        """Return the first cell of `contestant` at the same point of the sweep as `cell`."""
        for other in self.cells:
            same_point = all(cell.swept.get(n, value) == value for n, value in other.swept.items())
            if other.contestant == contestant and (same_point or self.has_one_contestant):
                return other
        return None
