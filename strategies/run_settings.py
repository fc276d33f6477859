"""All the settings of one run, resolved from one flat mapping."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from strategies.registry import ALGORITHMS, find_algorithm
from strategies.settings.job import JobSettings, MachineSettings, ReadingSettings, SplitSettings
from strategies.settings.paths import is_path
from strategies.settings.presets import default_model, presets_for
from strategies.settings.rounds import SITE_ROUND_TIMEOUT
from strategies.settings.schema import AUTO, Declaration, Scalar, Section, flat_name
from strategies.settings.training import TrainingSettings
from strategies.strategy import algorithm_of, default_combine
from task.common.errors import IgnoredSettingError, SettingsError, suggestion
from task.common.plugins import is_pretrained
from task.data.named.catalog import DATASETS, HUB_PREFIX
from task.data.spec import DataSpec

_GENERAL: tuple[type[Section], ...] = (JobSettings, SplitSettings, ReadingSettings, MachineSettings)
_TABLE_ONLY = (
    *("decimal", "absent-columns", "missing-values"),
    *(f"{kind}-columns" for kind in ("ignore", "numeric", "categorical", "text")),
)
_OWN_FILES_ONLY = (
    *("label-column", "time-column", "label-map", "objective", "column-names", "sheet"),
    *("group-column", "order-column", "encoding", "accept-checks"),
)
_NOT_FOR_A_TASK = (
    *("model", "freeze", "lora-rank", "class-weights", "augment", "max-samples", "data-dir"),
    *("alpha", "classes-per-client", "client-column", "test-set", "positive-class", "image-size"),
    *("fold", "public-data"),
    *_TABLE_ONLY,
    *_OWN_FILES_ONLY,
)

SectionT = TypeVar("SectionT", bound=Section)
SIMULATION_ONLY = (*SplitSettings.declarations(), *MachineSettings.declarations())


def all_declarations() -> dict[str, Declaration]:
    sections: list[type[Section]] = [*_GENERAL, TrainingSettings]
    sections += [algorithm.settings_type for algorithm in ALGORITHMS.values()]
    declared: dict[str, Declaration] = {}
    for section in sections:
        declared |= {n: found for n, found in section.declarations().items() if n not in declared}
    return declared


def algorithms_using(name: str) -> list[str]:
    return [key for key, found in ALGORITHMS.items() if name in found.settings_type.declarations()]


def without_defaults(values: Mapping[str, object]) -> dict[str, object]:
    """Keep only what was changed. Flower's run config lists every setting, given or not."""
    declared = all_declarations()
    return {n: v for n, v in values.items() if n not in declared or v != declared[n].default}


def is_given(values: Mapping[str, object], name: str) -> bool:
    return values.get(name, AUTO) != AUTO


@dataclass(frozen=True)
class RunSettings:
    job: JobSettings
    reading: ReadingSettings
    training: TrainingSettings
    split: SplitSettings | None
    """`None` across sites, as is `machine`."""
    machine: MachineSettings | None
    idle: dict[str, str]
    """The settings that this kind of data has no use for, each with the reason."""
    ignored: dict[str, str]
    """The given settings that would have no effect, each with the reason."""

    @classmethod
    def resolve(cls, given: Mapping[str, object], spec: DataSpec | None = None) -> "RunSettings":
        """Check every value and fill in the rest. Without `spec`, defaults are provisional."""
        settings = cls.read(given, spec)
        for name, reason in settings.ignored.items():
            raise IgnoredSettingError(name, reason)
        return settings

    @classmethod
    def read(cls, given: Mapping[str, object], spec: DataSpec | None = None) -> "RunSettings":
        """Like `resolve`, but only list the settings that would be ignored."""
        values = {flat_name(name): value for name, value in given.items()}
        chosen = JobSettings.parse(_part(JobSettings, values))
        strategy = find_algorithm(chosen.algorithm)
        ignored = _foreign(values, chosen.algorithm, strategy.settings_type)
        at_sites = is_given(values, "expected-sites") and bool(values["expected-sites"])
        dataset = spec.name if spec else None
        if not spec and not at_sites and not chosen.task:
            dataset = _named_dataset(values)
        model = chosen.model if is_given(values, "model") else default_model(dataset, spec)
        momentum = _has_momentum(values, strategy.settings_type)
        optimizer = str(values["optimizer"]) if is_given(values, "optimizer") else "sgd"
        presets = presets_for(dataset, chosen.task or model, momentum, optimizer)
        presets |= {"dataset": "", "partition": "iid"} if chosen.task else {}
        presets |= default_combine(strategy, values)
        presets["round-timeout"] = SITE_ROUND_TIMEOUT if at_sites else 0.0
        presets |= {"partition": "natural"} if values.get("client-column") else {}
        presets |= {"test-set": "clients"} if values.get("fold") else {}

        def section(kind: type[SectionT]) -> SectionT:
            found, idle = kind.read(_part(kind, values), presets)
            ignored.update(idle)
            return found

        training, reading = section(strategy.settings_type), section(ReadingSettings)
        split = None if at_sites else section(SplitSettings)
        machine = None if at_sites else section(MachineSettings)
        algorithm_of(strategy, training)  # These two refuse what cannot work together.
        reading.options()
        _check_fold(split, reading)
        _check_privacy(chosen, training, reading, is_own_data=bool(split) and not dataset)
        idle = _idle(dataset, spec, split)
        if is_pretrained(model):  # A named data set's images are resized for it.
            idle = {n: why for n, why in idle.items() if n != "image-size" or not dataset}
        if dataset and reading.objective == "classes":
            del idle["objective"]
        changed = {*reading.model_dump(by_alias=True, exclude_defaults=True)}
        if dataset and chosen.public_data and not at_sites:
            ignored["public-data"] = f"{dataset} has a fixed form"
        if at_sites:
            unused = (n for n in SIMULATION_ONLY if n in without_defaults(values))
            ignored |= dict.fromkeys(unused, "each site has its own data and device")
        if chosen.task:
            idle = dict.fromkeys(_NOT_FOR_A_TASK, "the task brings its own data, model and loss")
            changed = {name for name in without_defaults(values) if is_given(values, name)}
        if split is None and strategy.pools_data:
            raise SettingsError(
                f"{strategy.name} needs all the data in one place, so it is only for a simulation."
            )
        ignored |= {name: reason for name, reason in idle.items() if name in changed}
        return cls(section(JobSettings), reading, training, split, machine, idle, ignored)

    def check_clients(self, clients: list[str]) -> None:
        self.training.check_work_covers(clients, and_no_others=True)
        self.training.check_count(len(clients))

    def flat(self) -> dict[str, Scalar]:
        sections = (self.job, self.split, self.reading, self.machine, self.training)
        values = {n: v for section in sections if section for n, v in section.flat().items()}
        return {name: value for name, value in values.items() if name not in self.idle}


def _foreign(values: Mapping[str, object], algorithm: str, own: type[Section]) -> dict[str, str]:
    """Return the given settings that belong to other algorithms, and refuse unknown ones."""
    known = {name for section in (*_GENERAL, own) for name in section.declarations()}
    foreign = {}
    for name in sorted(values.keys() - known):
        if name not in all_declarations():
            hint = suggestion(name, known | set(all_declarations()))
            raise SettingsError(f"Unknown setting {name}.{hint}")
        if is_given(values, name):
            users = ", ".join(algorithms_using(name))
            foreign[name] = f"it is a setting of {users}, and algorithm is {algorithm}"
    return foreign


def _check_fold(split: SplitSettings | None, reading: ReadingSettings) -> None:
    if split and split.fold and split.test_set == "central":
        raise SettingsError("Folds divide each client's own samples, so test-set must be clients.")
    if split and split.fold and reading.order_column:
        raise SettingsError("Folds would train on later rows than they score: drop order-column.")


def _check_privacy(
    job: JobSettings, training: TrainingSettings, reading: ReadingSettings, *, is_own_data: bool
) -> None:
    if not training.is_private:
        return
    if job.class_weights != "none":
        raise SettingsError("class-weights cannot go with dp-epsilon: clipping would undo them.")
    if reading.order_column:
        raise SettingsError(
            "order-column cannot go with dp-epsilon: the split must not depend on the rows' values."
        )
    if is_own_data and not job.task and not job.public_data:
        raise SettingsError(
            "dp-epsilon needs public-data: classes, categories and scales that were taken from "
            "the clients' data would be in the model without noise."
        )


def _has_momentum(values: Mapping[str, object], own: type[Section]) -> bool:
    with suppress(KeyError, ValueError):  # It has no such setting, or will refuse this value.
        default = own.declarations()["momentum"].default
        return float(str(values["momentum"] if is_given(values, "momentum") else default)) > 0
    return False


def _named_dataset(values: Mapping[str, object]) -> str | None:
    """Return the data set's name, or `None` for the user's own data."""
    dataset = str(values["dataset"]) if is_given(values, "dataset") else "digits"
    if dataset in DATASETS:
        return dataset
    if is_path(dataset) or dataset.startswith(HUB_PREFIX):
        return None
    raise SettingsError(
        SplitSettings.declarations()["dataset"].refuse(dataset) + suggestion(dataset, DATASETS)
    )


def _idle(
    dataset: str | None, spec: DataSpec | None, split: SplitSettings | None
) -> dict[str, str]:
    idle = {}
    if dataset:
        unread = (*_TABLE_ONLY, *_OWN_FILES_ONLY, "image-size")
        idle = dict.fromkeys(unread, f"{dataset} has a fixed form")
    elif spec and not spec.columns:
        idle = dict.fromkeys(_TABLE_ONLY, "the data is no table")
    if spec and spec.kind != "images":
        idle["image-size"] = "the data is no images"
    if split and split.test_set == "central" and split.partition != "natural":
        idle["test-fraction"] = "test-set is central"
    if split and split.fold:
        idle["test-fraction"] = "a fold is held out"
    return idle


def _part(section: type[Section], values: Mapping[str, object]) -> dict[str, object]:
    declared = section.declarations()
    return {name: value for name, value in values.items() if name in declared}
