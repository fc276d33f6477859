"""All the settings of one run, resolved from one flat mapping."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from strategies.registry import ALGORITHMS, find_algorithm
from strategies.settings.job import JobSettings, MachineSettings, SplitSettings
from strategies.settings.presets import dataset_presets, training_presets
from strategies.settings.schema import AUTO, Declaration, Scalar, Section, flat_name
from strategies.settings.training import SITE_ROUND_TIMEOUT, TrainingSettings
from task.errors import SettingsError, nearest
from task.samples import DataSpec
from task.sources.named import DATASETS

SIMULATION_ONLY = (*SplitSettings.declarations(), *MachineSettings.declarations())


@cache
def all_declarations() -> dict[str, Declaration]:
    sections: list[type[Section]] = [JobSettings, SplitSettings, MachineSettings, TrainingSettings]
    sections += [algorithm.settings_type for algorithm in ALGORITHMS.values()]
    return {name: found for section in sections for name, found in section.declarations().items()}


def algorithms_using(name: str) -> list[str]:
    return [key for key, found in ALGORITHMS.items() if name in found.settings_type.declarations()]


def without_defaults(values: Mapping[str, object]) -> dict[str, object]:
    """Keep only what was changed. Flower's run config lists every setting, given or not."""
    declared = all_declarations()
    return {n: v for n, v in values.items() if n not in declared or v != declared[n].default}


def resolve_split(values: Mapping[str, object]) -> SplitSettings:
    dataset = _part(SplitSettings, values).get("dataset", "digits")
    split = SplitSettings.parse(_part(SplitSettings, values), dataset_presets(str(dataset)))
    if split.dataset not in DATASETS:
        refusal = SplitSettings.declarations()["dataset"].refuse(split.dataset)
        raise SettingsError(refusal + nearest(split.dataset, DATASETS))
    return split


@dataclass(frozen=True)
class RunSettings:
    job: JobSettings
    training: TrainingSettings
    split: SplitSettings | None
    """`None` across sites, as is `machine`."""
    machine: MachineSettings | None

    @classmethod
    def resolve(cls, given: Mapping[str, object], spec: DataSpec | None = None) -> "RunSettings":
        """Check every value and fill in the rest. Without `spec`, defaults are provisional."""
        values = {flat_name(name): value for name, value in given.items()}
        algorithm = find_algorithm(JobSettings.parse(_part(JobSettings, values)).algorithm)
        own = _part(algorithm.settings_type, values)
        general = {*JobSettings.declarations(), *SIMULATION_ONLY}
        for name in values.keys() - own.keys() - general:
            if name not in all_declarations():
                raise SettingsError(f"Unknown setting {name}.{nearest(name, all_declarations())}")
            if values[name] != AUTO:
                raise SettingsError(
                    f"{name} would be ignored: it is a setting of "
                    f"{' and '.join(algorithms_using(name))}, and algorithm is {algorithm.name}."
                )

        simulated = not algorithm.settings_type.parse(own).sites
        split = resolve_split(values) if simulated else None
        machine = MachineSettings.parse(_part(MachineSettings, values)) if simulated else None
        dataset = spec.name if spec else split.dataset if split else None
        job = JobSettings.parse(_part(JobSettings, values), dataset_presets(dataset))
        presets = training_presets(dataset, job.model)
        presets["round-timeout"] = 0.0 if simulated else SITE_ROUND_TIMEOUT
        return cls(job, algorithm.settings_type.parse(own, presets), split, machine)

    def check_clients(self, clients: list[str]) -> None:
        self.training.check_work_covers(clients, and_no_others=True)
        self.training.check_count(len(clients))

    def flat(self) -> dict[str, Scalar]:
        sections = (self.job, self.split, self.machine, self.training)
        return {n: v for section in sections if section for n, v in section.flat().items()}


def _part(section: type[Section], values: Mapping[str, object]) -> dict[str, object]:
    declared = section.declarations()
    return {name: value for name, value in values.items() if name in declared}
