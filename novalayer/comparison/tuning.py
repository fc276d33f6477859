"""Chooses each algorithm's settings on validation samples, with as many trials for each."""

import hashlib
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from novalayer.comparison.design import MOST_RUNS, Design
from novalayer.comparison.schedule import Cell
from novalayer.report.metric import Metric
from task.common.errors import IgnoredSettingError, SettingsError

_VALIDATION_FRACTION = 0.2
_FIRST_SEED = 1000


class Trial(BaseModel):
    line: str
    """The label of the comparison's line, before tuning."""
    values: dict[str, Any]
    score: float | None
    """The mean over the tuning seeds. `None` if a run failed, or has no such score."""
    problem: str = ""


class Tuning(BaseModel):
    metric: str
    seeds: list[int]
    trials: list[Trial]

    @property
    def best(self) -> dict[str, Trial]:
        """Each line's best trial. Of equal ones it is the first."""
        sign, best = Metric(self.metric).sign, dict[str, Trial]()
        for trial in self.trials:
            leader = best.get(trial.line)
            if trial.score is not None and (
                leader is None or sign * trial.score > sign * (leader.score or 0)
            ):
                best[trial.line] = trial
        return best

    @property
    def chosen(self) -> dict[str, dict[str, Any]]:
        return {line: trial.values for line, trial in self.best.items()}

    def at_an_end(self) -> list[str]:
        """Name the chosen numbers beyond which nothing was tried."""
        found = []
        for line, values in self.chosen.items():
            for name, value in values.items():
                tried = _numbers(t.values.get(name) for t in self.trials if t.line == line)
                own = _numbers([value])
                if len(tried) > 1 and own and own[0] in (tried[0], tried[-1]) and own[0] != 0:
                    found.append(f"{name} of {line}")
        return found


def trial_cells(design: Design) -> list[Cell]:
    """Return the same number of trials for each cell: by default, all of the smallest grid."""
    grids = [design.grid(cell) for cell in design.cells]
    for name in design.tuned_names:
        if not any(name in point for grid in grids for point in grid):
            raise IgnoredSettingError(name, "it is to be tuned, and no algorithm has a use for it")
    budget = design.trials or max(min(map(len, grids)), 2)
    trials = []
    for cell, grid in zip(design.cells, grids, strict=True):
        if len(grid) < budget:
            raise SettingsError(
                f"Each algorithm gets {budget} trials, and {cell.label} has only {len(grid)} to "
                "choose from. Tune a setting that it has a use for, such as lr, with more values."
            )
        every = [cell.with_tuned(point) for point in grid]
        # A digest draws at random, and keeps most of the draw when values are added.
        drawn = sorted(every, key=lambda own: hashlib.sha256(own.label.encode()).digest())[:budget]
        trials += [own for own in every if own in drawn]
    return trials


def design_of_trials(design: Design, trials: Sequence[Cell]) -> Design:
    """Return a comparison of the trials, on validation samples and with seeds of its own."""
    count, taken = design.tune_seeds or 1, set(design.seed_list)
    unused = (seed for seed in range(_FIRST_SEED, 3 * MOST_RUNS) if seed not in taken)
    variants = {}
    for trial in trials:
        settings = {name: value for name, value in trial.settings.items() if name != "seed"}
        if not any(_numbers([settings.get("validation-fraction")])):
            settings["validation-fraction"] = _VALIDATION_FRACTION
        variants[trial.label] = settings
    given = {"variants": variants, "seeds": [next(unused) for _ in range(count)]}
    return Design.model_validate(given | {"metric": design.metric})


def mean_of_all(scores: Sequence[float | None], seeds: int) -> float | None:
    """A trial that fails with one seed must not win on the others."""
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if len(known) == seeds else None


def _numbers(values: Iterable[Any]) -> list[float]:
    """Return those that are numbers, in order. A flag gives them as text."""
    numbers = set()
    for value in values:
        with suppress(TypeError, ValueError):
            numbers.add(float(value))
    return sorted(numbers)
