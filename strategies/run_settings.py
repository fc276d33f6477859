"""All the settings of one run, resolved from one flat mapping."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from strategies.registry import ALGORITHMS, find_algorithm
from strategies.settings.job import JobSettings, MachineSettings, ReadingSettings, SplitSettings
from strategies.settings.paths import is_path
from strategies.settings.presets import default_model, presets_for
from strategies.settings.schema import AUTO, Declaration, Scalar, Section, flat_name
from strategies.settings.training import SITE_ROUND_TIMEOUT, TrainingSettings
from task.common.errors import IgnoredSettingError, SettingsError, suggestion
from task.data.named.catalog import DATASETS, HUB_PREFIX
from task.data.spec import DataSpec

_GENERAL: tuple[type[Section], ...] = (JobSettings, SplitSettings, ReadingSettings, MachineSettings)
_TABLE_ONLY = (
    "ignore-columns",
    "numeric-columns",
    "categorical-columns",
    "text-columns",
    "decimal",
)

SIMULATION_ONLY = (*SplitSettings.declarations(), *MachineSettings.declarations())


@cache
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

    @classmethod
    def resolve(cls, given: Mapping[str, object], spec: DataSpec | None = None) -> "RunSettings":
        """Check every value and fill in the rest. Without `spec`, defaults are provisional."""
        values = {flat_name(name): value for name, value in given.items()}
        chosen = JobSettings.parse(_part(JobSettings, values))
        training_type = find_algorithm(chosen.algorithm).settings_type
        _check_names(values, chosen.algorithm, training_type)
        own = _part(training_type, values)
        training = training_type.parse(own)

        dataset = spec.name if spec else None if training.expected_sites else _named_dataset(values)
        model = (
            chosen.model
            if is_given(values, "model")
            else default_model(dataset, spec.kind if spec else None)
        )
        presets = presets_for(dataset, model, with_momentum=bool(getattr(training, "momentum", 0)))
        presets["round-timeout"] = SITE_ROUND_TIMEOUT if training.expected_sites else 0.0
        presets |= {"partition": "natural"} if values.get("client-column") else {}
        split = machine = None
        if not training.expected_sites:
            split = SplitSettings.parse(_part(SplitSettings, values), presets)
            machine = MachineSettings.parse(_part(MachineSettings, values))

        reading = ReadingSettings.parse(_part(ReadingSettings, values))
        reading.options()
        idle = _idle(dataset, spec, split)
        for name in reading.model_dump(by_alias=True, exclude_defaults=True).keys() & idle.keys():
            raise IgnoredSettingError(name, idle[name])
        job = JobSettings.parse(_part(JobSettings, values), presets)
        return cls(job, reading, training_type.parse(own, presets), split, machine, idle)

    def check_clients(self, clients: list[str]) -> None:
        self.training.check_work_covers(clients, and_no_others=True)
        self.training.check_count(len(clients))

    def flat(self) -> dict[str, Scalar]:
        sections = (self.job, self.split, self.reading, self.machine, self.training)
        values = {n: v for section in sections if section for n, v in section.flat().items()}
        return {name: value for name, value in values.items() if name not in self.idle}


def _check_names(values: Mapping[str, object], algorithm: str, own: type[Section]) -> None:
    known = {name for section in (*_GENERAL, own) for name in section.declarations()}
    for name in sorted(values.keys() - known):
        if name not in all_declarations():
            raise SettingsError(
                f"Unknown setting {name}.{suggestion(name, known | set(all_declarations()))}"
            )
        if is_given(values, name):
            users = ", ".join(algorithms_using(name))
            raise IgnoredSettingError(
                name, f"it is a setting of {users}, and algorithm is {algorithm}"
            )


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
        idle = dict.fromkeys(
            (*_TABLE_ONLY, "label-column", "image-size"), f"{dataset} has a fixed form"
        )
    elif spec and not spec.columns:
        idle = dict.fromkeys(_TABLE_ONLY, "the data is no table")
    if spec and spec.kind != "images":
        idle["image-size"] = "the data is no images"
    if split and split.test_set == "central" and split.partition != "natural":
        idle["test-fraction"] = "test-set is central"
    return idle


def _part(section: type[Section], values: Mapping[str, object]) -> dict[str, object]:
    declared = section.declarations()
    return {name: value for name, value in values.items() if name in declared}
