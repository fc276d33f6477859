"""What a comparison is asked to run, and the runs that follow from it."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from novalayer.report.metric import BUILT_IN
from novalayer.settings_file import hyphenated, overlaid
from strategies.registry import find_algorithm
from strategies.run_settings import RunSettings, all_declarations
from strategies.settings.paths import resolve_paths
from strategies.settings.schema import AUTO, flat_name, split_list
from task.common.errors import IgnoredSettingError, SettingsError, suggestion
from task.data.holdout import MAX_FOLDS, Fold
from task.data.spec import optional

_MOST_RUNS = 10_000
_FORMS = {
    "algorithms": "names such as flayer,fedavg",
    "seeds": f"a count from 1 to {_MOST_RUNS:,}, or a list such as 0,4,7",
    "folds": f"a count from 2 to {MAX_FOLDS}",
    "sweep": "a list of values for each setting, such as lr = [0.01, 0.1]",
    "variants": "a table of settings for each name, such as [variants.slow]",
    "baseline": "the name of an algorithm or a variant",
    "metric": "a metric's name, such as auc",
    "target-accuracy": "a number above 0 and at most 1",
}


def _listed(value: object) -> object:
    return split_list(value) if isinstance(value, str) else value


def _count_or_list(value: object) -> object:
    return _listed(value) if "," in str(value) else value


class Split(NamedTuple):
    """What the paired runs of all the cells have in common."""

    seed: int
    fold: str | None = None
    """As the setting `fold`, such as 2/5."""

    @property
    def label(self) -> str:
        return f"seed {self.seed}" + (f", fold {self.fold}" if self.fold else "")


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
    def algorithm(self) -> str:
        return str(self.settings.get("algorithm", "flayer"))

    @property
    def rounds(self) -> int | None:
        """`None` leaves them to the data's default."""
        given = self.settings.get("rounds", AUTO)
        return None if given == AUTO else int(float(given))

    def in_fold(self, fold: str | None) -> "Cell":
        return replace(self, settings=self.settings | {"fold": fold}) if fold else self

    def run_name(self, seed: int) -> str:
        fold = str(self.settings.get("fold", "")).replace("/", "of")
        name = f"{self.label}-seed{seed}" + (f"-fold{fold}" if fold else "")
        return re.sub(r"[^\w.=-]+", "_", name).lstrip(".")

    def name_in(self, split: Split) -> str:
        return self.in_fold(split.fold).run_name(split.seed)


@dataclass(frozen=True)
class Schedule:
    """The runs of a comparison, as plain data that can be read without anyone's code."""

    cells: list[Cell]
    seeds: list[int]
    baseline: str
    folds: int | None = None

    @property
    def splits(self) -> list[Split]:
        count = self.folds or 0
        folds: list[str | None] = [str(Fold(number, count)) for number in range(1, count + 1)]
        return [Split(seed, fold) for seed in self.seeds for fold in folds or [None]]

    @property
    def jobs(self) -> list[tuple[Cell, int]]:
        """Split by split, so that an interrupted comparison has whole pairs."""
        return [(cell.in_fold(fold), seed) for seed, fold in self.splits for cell in self.cells]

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


class Design(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=flat_name, extra="forbid")

    settings: dict[str, Any] = {}
    algorithms: Annotated[list[str], BeforeValidator(_listed)] = []
    variants: dict[str, dict[str, Any]] = {}
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    seeds: Annotated[
        Annotated[int, Field(ge=1, le=_MOST_RUNS)] | Annotated[list[int], Field(min_length=1)],
        BeforeValidator(_count_or_list),
    ] = 3
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = optional(None)
    baseline: str | None = None
    metric: Annotated[str, Field(min_length=1)] | None = optional(None)
    target_accuracy: float | None = Field(None, gt=0, le=1)

    def overridden(self, given: Mapping[str, object], base: Path = Path()) -> "Design":
        """Apply a file's keys or the flags. Paths in them are relative to `base`."""
        values = hyphenated(given)
        own = {name: values.pop(name) for name in _FORMS if name in values}
        try:
            new = Design.model_validate(own)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise SettingsError(f"{name} must be {_FORMS[name]}; got {own[name]!r}.") from None

        def anchor(name: str, value: object) -> Any:
            return resolve_paths({name: value}, base)[name]

        sweep = {n: [anchor(n, v) for v in vs] for n, vs in hyphenated(new.sweep).items()}
        for name in sorted(values):
            if name in sweep or name not in overlaid(values, dict.fromkeys(sweep)):
                raise SettingsError(f"{name} is given, but the sweep replaces it.")
        kept = {n: vs for n, vs in overlaid(self.sweep, values).items() if n not in values}
        changes = new.model_dump(exclude_unset=True) | {"sweep": kept | sweep}
        changes["settings"] = overlaid(self.settings, resolve_paths(values, base))
        if "algorithms" in own:
            changes["algorithms"] = [anchor("algorithm", name) for name in new.algorithms]
        for name, variant in new.variants.items():
            changes["variants"][name] = resolve_paths(hyphenated(variant), base)
        return Design.model_validate(self.model_dump(by_alias=True) | hyphenated(changes))

    @property
    def seed_list(self) -> list[int]:
        if isinstance(self.seeds, list):
            return list(dict.fromkeys(self.seeds))
        first = RunSettings.resolve({"seed": self.settings.get("seed", 0)}).training.seed
        return list(range(first, first + self.seeds))

    @cached_property
    def cells(self) -> list[Cell]:
        """Check every setting, and give each to the cells that have a use for it."""
        self._check_own_keys()
        points = list(itertools.islice(itertools.product(*self.sweep.values()), _MOST_RUNS + 1))
        splits = len(self.seed_list) * (self.folds or 1)
        if len(points) * len(self._contestants) * splits > _MOST_RUNS:
            raise SettingsError(f"This comparison has more than {_MOST_RUNS:,} runs.")
        cells: dict[str, Cell] = {}
        ignored: dict[str, str] = {}
        for values, (name, own) in itertools.product(points, self._contestants.items()):
            point = dict(zip(self.sweep, values, strict=True))
            settings = self._fitted(overlaid(self.settings, point), own, ignored)
            swept = {n: value for n, value in point.items() if n in settings and n not in own}
            cell = Cell(name, swept, settings)
            cells.setdefault(cell.label, cell)
        for name, reason in ignored.items():
            if not any(name in cell.settings for cell in cells.values()):
                raise IgnoredSettingError(name, reason)
        if len({cell.run_name(0).casefold() for cell in cells.values()}) < len(cells):
            raise SettingsError("Two runs would share a folder: make their names differ by more.")
        return list(cells.values())

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.cells, self.seed_list, self._baseline, self.folds)

    @property
    def _baseline(self) -> str:
        names = list(self._contestants)
        return self.baseline or ("fedavg" if "fedavg" in names else names[0])

    @cached_property
    def _contestants(self) -> dict[str, dict[str, Any]]:
        listed = self.algorithms
        if not listed and not self.variants and self.sweep:
            listed = [str(self.settings.get("algorithm", "flayer"))]
        named = [(name.rpartition(":")[2], {"algorithm": name}) for name in listed]
        for name, own in self.variants.items():
            if len(listed) > 1 and "algorithm" not in own:
                raise SettingsError(f"The variant {name} must say which algorithm it is of.")
            named.append((name, {"algorithm": listed[0], **own} if listed else own))
        names = [name for name, _ in named]
        for name in names:
            if names.count(name) > 1:
                raise SettingsError(f"{name} is among the algorithms and variants twice.")
        return dict(named)

    def _check_own_keys(self) -> None:
        if not self._contestants:
            raise SettingsError("Say what to compare, such as: --algorithms flayer,fedavg,local")
        if self._baseline not in self._contestants:
            raise SettingsError(
                f"baseline must be one of {', '.join(self._contestants)}; got {self.baseline!r}."
            )
        for name, instead in (("seed", "seeds"), ("algorithm", "algorithms")):
            if name in self.sweep:
                raise SettingsError(f"{name} cannot be swept. Use --{instead}.")
        if any("seed" in own for own in self.variants.values()):
            raise SettingsError("A variant cannot have its own seed: the runs are paired by seed.")
        given = (self.settings, self.sweep, *self.variants.values())
        if self.folds and any(own.get("fold") for own in given):
            raise SettingsError("fold would be ignored: folds runs every one of them.")
        has_task = any(own.get("task") for own in given)
        if self.metric not in (None, *BUILT_IN) and not has_task:
            raise SettingsError(
                f"metric must be one of {', '.join(BUILT_IN)}, or one of a task's own; got "
                f"{self.metric!r}.{suggestion(str(self.metric).lower(), BUILT_IN)}"
            )
        for seed in self.seed_list:
            RunSettings.resolve({"seed": seed})

    def _fitted(
        self, shared: dict[str, Any], own: Mapping[str, Any], ignored: dict[str, str]
    ) -> dict[str, Any]:
        """Return the settings of one cell, less the shared ones that it would ignore."""
        settings = overlaid(shared, own)
        known = {n for other in self._contestants.values() for n in _declared(shared | other)}
        for name in shared.keys() - known - all_declarations().keys():
            hint = suggestion(name, [*known, *all_declarations(), *_FORMS])
            raise SettingsError(f"Unknown setting {name}.{hint}")
        foreign = known - _declared(settings) - all_declarations().keys() - own.keys()
        settings = {name: value for name, value in settings.items() if name not in foreign}
        first_fold = {"fold": str(Fold(1, self.folds))} if self.folds else {}
        resolved = RunSettings.read(settings | first_fold)
        if resolved.machine is None:
            raise SettingsError("expected-sites is for sites; a comparison is a simulation.")
        for name in sorted(resolved.ignored.keys() & {*own, "fold"}):
            raise IgnoredSettingError(name, resolved.ignored[name])
        ignored |= resolved.ignored
        return {name: value for name, value in settings.items() if name not in resolved.ignored}


def _declared(settings: Mapping[str, Any]) -> set[str]:
    strategy = find_algorithm(str(settings.get("algorithm", "flayer")))
    return set(strategy.settings_type.declarations())
