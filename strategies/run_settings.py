"""Resolves what a user gives into the typed settings of one run.

The settings are declared in `task.config`. This module adds what depends on the algorithm.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from strategies.programs.program import Program
from strategies.programs.studies.study import Study
from strategies.programs.training.clock import with_rate_files_read
from strategies.registry import ALGORITHMS, BUILT_IN, find_algorithm_or_program
from strategies.strategy import FederatedStrategy, algorithm_of, default_combine
from task.common.errors import IgnoredSettingError, SettingsError, suggestion
from task.config import compatibility
from task.config.aggregation_settings import PartSettings
from task.config.data_settings import ReadingSettings, SplitSettings
from task.config.declarations import AUTO, Declaration, Section, hyphenated, is_given
from task.config.flat_values import Scalar
from task.config.job_settings import JobSettings, MachineSettings
from task.config.presets import default_model, presets_for, segmentation_schedule, tuned_rates_of
from task.config.program_settings import MODEL_SETTINGS, TRAINS_NO_MODEL
from task.config.round_settings import (
    SITE_ROUND_TIMEOUT,
    FaultSettings,
    LocalTrainingSettings,
    ParticipationSettings,
)
from task.config.scoring_settings import ScoringSettings
from task.config.training_settings import TrainingSettings
from task.data.schema.revisions import rules_of
from task.data.schema.spec import DataSpec

_SectionT = TypeVar("_SectionT", bound=Section)

_SCALE_STEPS = {"server-momentum", "server-lr", "flayer-gain", "dp-epsilon"}
_TOPICS: dict[str, type[Section]] = {
    "Algorithm and model": JobSettings,
    "Data and its split (simulation only)": SplitSettings,
    "Reading data": ReadingSettings,
    "Machine (simulation only)": MachineSettings,
    "Local training": LocalTrainingSettings,
    "Scoring": ScoringSettings,
    "Participation": ParticipationSettings,
    "Simulated faults": FaultSettings,
    "Aggregation and privacy": PartSettings,
}


@dataclass(frozen=True)
class RunSettings:
    """All the settings of one run, checked and with every default filled in.

    Attributes:
        job: The algorithm, the model and the rounds.
        reading: How data is read.
        training: What the algorithm takes, as an instance of its `settings_type`.
        split: How a simulation splits its data. It is `None` across sites.
        machine: What a simulation runs on. It is `None` across sites.
        inapplicable: The settings that this kind of data has no use for, each with the reason.
        ignored: The given settings that would have no effect, each with the reason.

    Examples:
        >>> settings = RunSettings.resolve({"algorithm": "fednova", "lr-milestones": "10,20"})
        >>> settings.job.rounds, settings.split.clients, settings.training.lr_milestones
        (40, 10, (10, 20))
        >>> RunSettings.resolve(settings.flat()) == settings
        True
    """

    job: JobSettings
    reading: ReadingSettings
    training: TrainingSettings
    split: SplitSettings | None
    machine: MachineSettings | None
    inapplicable: dict[str, str]
    ignored: dict[str, str]

    @classmethod
    def resolve(
        cls, given: Mapping[str, object], spec: DataSpec | None = None, *, tuned_rate: bool = True
    ) -> "RunSettings":
        """Check the flat values that are `given`, and fill in the rest.

        The default model, and what follows from it, is only a guess without the data's `spec`.
        Without `tuned_rate`, the default rates are the model's and the server optimiser's.

        Raises:
            SettingsError: If a value is unknown, out of range, or would have no effect.
        """
        settings = cls.read(given, spec, tuned_rate=tuned_rate)
        for name, reason in settings.ignored.items():
            raise IgnoredSettingError(name, reason)
        return settings

    @classmethod
    def read(
        cls, given: Mapping[str, object], spec: DataSpec | None = None, *, tuned_rate: bool = True
    ) -> "RunSettings":
        """Resolve the settings, but list those without effect in `ignored` instead of raising."""
        values = with_rate_files_read(hyphenated(given))
        asked = JobSettings.parse(JobSettings.declared_in(values))
        algorithm = find_algorithm_or_program(asked.algorithm)
        ignored = _of_other_algorithms(values, asked.algorithm, algorithm.settings_type)

        at_sites = is_given(values, "expected-sites") and bool(values["expected-sites"])
        dataset = spec.name if spec else None
        if at_sites:
            compatibility.refuse_simulation_only(values)
        elif not spec and not asked.task:
            dataset = compatibility.named_dataset(values)
        defaults = _presets(values, asked, algorithm, dataset, spec)
        if tuned_rate and asked.algorithm in ALGORITHMS:
            defaults |= _tuned_rates(values, defaults, asked.algorithm, dataset)
        is_program = not issubclass(algorithm, FederatedStrategy)
        if is_program:  # It may have an lr of its own, to which a model's presets do not apply.
            for_training = TrainingSettings.declarations()
            defaults = {name: value for name, value in defaults.items() if name not in for_training}
        fixed = algorithm.fixed_settings if issubclass(algorithm, Study) else {}
        if fixed:  # Starting Ray would take longer than the study.
            defaults |= {"workers": 0, **fixed}
        defaults |= default_combine(algorithm, values)
        defaults["round-timeout"] = SITE_ROUND_TIMEOUT if at_sites else 0.0

        def section(kind: type[_SectionT]) -> _SectionT:
            parsed, unused = kind.read(kind.declared_in(values), defaults)
            ignored.update(unused)
            return parsed

        job, training = section(JobSettings), section(algorithm.settings_type)
        reading = section(
            algorithm.reading_type if issubclass(algorithm, Program) else ReadingSettings
        )
        split = None if at_sites else section(SplitSettings)
        machine = None if at_sites else section(MachineSettings)

        if issubclass(algorithm, FederatedStrategy):
            _check_strategy(algorithm, training, at_sites=at_sites)
        if spec:
            training.check_scoring(spec.objective, len(spec.classes), spec.positive)
            if spec.objective == "segmentation":
                compatibility.check_segmentation(job, training)
            has_ranks = spec.kind != "task" and rules_of(spec.revision).ranks_survival_times
            if training.horizon and has_ranks:
                raise SettingsError(
                    "horizon needs the times themselves, and this partition stores their ranks. "
                    "Run `novalayer partition` again."
                )
        if split:
            compatibility.check_fold(split, reading)
        if training.uses_dp and not is_program:
            compatibility.check_dp(job, reading, simulates_own_data=not (at_sites or dataset))

        if dataset and job.public_data and not at_sites:
            ignored["public-data"] = f"{dataset} has a fixed form"
        inapplicable = compatibility.inapplicable_settings(job, reading, split, dataset, spec)
        changed = {name for name in without_defaults(values) if is_given(values, name)}
        if not job.task:  # A flag's text differs from a default number, so compare parsed values.
            changed -= ReadingSettings.declarations().keys()
            changed.update(reading.model_dump(by_alias=True, exclude_defaults=True))
        if is_program:
            why = f"{job.algorithm} trains no network" if fixed else TRAINS_NO_MODEL
            inapplicable |= {name: why for name in MODEL_SETTINGS if name not in fixed}
        for name, value in fixed.items():
            if is_given(values, name) and str(values[name]) != str(value):
                ignored[name] = f"with {job.algorithm} it is always {value}"
        ignored |= {name: reason for name, reason in inapplicable.items() if name in changed}
        return cls(job, reading, training, split, machine, inapplicable, ignored)

    def check_clients(self, clients: list[str]) -> None:
        """Refuse settings that do not fit a federation of exactly these clients."""
        self.training.check_work_covers(clients, and_no_others=True)
        self.training.check_count(len(self.training.trainers_among(clients)))

    def flat(self) -> dict[str, Scalar]:
        """Return the settings in use, as config.toml holds them and `resolve` takes them."""
        sections = (self.job, self.split, self.reading, self.machine, self.training)
        values = {n: v for section in sections if section for n, v in section.flat().items()}
        return {name: value for name, value in values.items() if name not in self.inapplicable}


def _check_strategy(
    strategy: type[FederatedStrategy], training: TrainingSettings, *, at_sites: bool
) -> None:
    """Refuse a strategy whose parts do not fit the settings, or that cannot run at sites."""
    algorithm_of(strategy, training)
    if at_sites and strategy.pools_data:
        raise SettingsError(
            f"{strategy.name} needs all the data in one place, so it is only for a simulation."
        )


def _presets(
    values: Mapping[str, object],
    job: JobSettings,
    algorithm: type[FederatedStrategy | Program],
    dataset: str | None,
    spec: DataSpec | None,
) -> dict[str, object]:
    """Return the defaults that follow from the data, the model and the other given values."""
    model = job.model
    if not is_given(values, "model"):
        model = default_model(dataset, spec)
    with_momentum = _has_momentum(values, algorithm.settings_type)
    for_optimizer = partial(presets_for, dataset, job.task or model, with_momentum, form=spec)
    optimizer = str(for_optimizer().get("optimizer", "sgd"))
    if is_given(values, "optimizer"):
        optimizer = str(values["optimizer"])
    elif optimizer != "sgd" and not _allows(algorithm, optimizer, values):
        optimizer = "sgd"
    presets = for_optimizer(optimizer)
    if "optimizer" in presets:
        presets["optimizer"] = optimizer
    if spec and spec.objective == "segmentation" and not job.task:
        rounds = JobSettings.parse(JobSettings.declared_in(values), presets).rounds
        presets |= segmentation_schedule(rounds)
    if job.task:
        presets |= {"dataset": "", "partition": "iid"}
    if values.get("client-column"):
        presets["partition"] = "natural"
    if values.get("fold"):
        presets["test-set"] = "clients"
    return presets


def _tuned_rates(
    values: Mapping[str, object], presets: Mapping[str, object], algorithm: str, dataset: str | None
) -> dict[str, float]:
    """Return the tuned rates that hold for a run of this built-in algorithm."""
    model = str(presets["model"])
    is_plain = _is_plain_sgd(values, presets, ALGORITHMS[algorithm].settings_type)
    rates = tuned_rates_of(algorithm, dataset, model)
    if model == "resnet18":
        # Its tuned server-lr holds only with its tuned lr. At a high lr the clients move much
        # further than the server, so their BatchNorm statistics do not fit the global model.
        return rates if is_plain and not is_given(values, "lr") else {}
    if is_given(values, "server-optimizer"):
        # Take the rate of the algorithm that is named after this optimiser, such as fedadam.
        named = tuned_rates_of(f"fed{values['server-optimizer']}", dataset, model)
        if "server-lr" in named:
            rates["server-lr"] = named["server-lr"]
    if not (is_plain and dataset):  # On a user's data, CIFAR-10's lr did no better than the preset.
        rates.pop("lr", None)
    return rates


def _is_plain_sgd(
    values: Mapping[str, object], presets: Mapping[str, object], settings_type: type[Section]
) -> bool:
    """Tell whether the steps are like those of the tuning. With others, its rate may diverge."""
    changed = {name: value for name, value in without_defaults(values).items() if value != AUTO}
    is_sgd = {**presets, **changed}.get("optimizer", "sgd") == "sgd"
    return is_sgd and not _has_momentum(values, settings_type) and not changed.keys() & _SCALE_STEPS


def _allows(
    algorithm: type[FederatedStrategy | Program], optimizer: str, values: Mapping[str, object]
) -> bool:
    """Tell whether the algorithm and the given values can go with this local optimiser."""
    if not issubclass(algorithm, FederatedStrategy):
        return False
    kind = algorithm.settings_type
    try:
        settings, unused = kind.read(kind.declared_in(values), {"optimizer": optimizer})
        algorithm_of(algorithm, settings)
    except SettingsError:
        return False
    return "momentum" not in unused


def _has_momentum(values: Mapping[str, object], settings_type: type[Section]) -> bool:
    with suppress(KeyError, ValueError):  # It has no such setting, or will refuse this value.
        default = settings_type.declarations()["momentum"].default
        return float(str(values["momentum"] if is_given(values, "momentum") else default)) > 0
    return False


def _of_other_algorithms(
    values: Mapping[str, object], algorithm: str, settings_type: type[Section]
) -> dict[str, str]:
    """Return the given settings that belong to other algorithms, and refuse unknown ones."""
    sections = (*_TOPICS.values(), settings_type)
    known = {name for section in sections for name in section.declarations()}
    reasons = {}
    for name in sorted(values.keys() - known):
        if name not in all_declarations():
            hint = suggestion(name, known | set(all_declarations()))
            raise SettingsError(f"Unknown setting {name}.{hint}")
        if is_given(values, name):
            users = ", ".join(algorithms_using(name))
            reasons[name] = f"it is a setting of {users}, and algorithm is {algorithm}"
    return reasons


def declarations_by_topic() -> dict[str, list[Declaration]]:
    """Return every built-in setting once, under the headings of `--help` and the reference."""
    topics = {topic: dict(section.declarations()) for topic, section in _TOPICS.items()}
    job = topics["Algorithm and model"]
    names = f"{', '.join(BUILT_IN)}, module:Class or file.py:Class"
    job["algorithm"] = replace(job["algorithm"], allowed=names)
    own = topics["Settings of some algorithms"] = {}
    for algorithm in BUILT_IN.values():
        for name, declaration in algorithm.settings_type.declarations().items():
            if name not in TrainingSettings.declarations():
                own.setdefault(name, declaration)
    return {topic: list(declared.values()) for topic, declared in topics.items()}


@cache
def all_declarations() -> dict[str, Declaration]:
    """Return every built-in setting by its name."""
    return {each.name: each for topic in declarations_by_topic().values() for each in topic}


def algorithms_using(name: str) -> list[str]:
    """Return the built-in algorithms that take the setting `name`."""
    return [key for key, found in BUILT_IN.items() if name in found.settings_type.declarations()]


def which_algorithms(name: str) -> str:
    """Say in a sentence which algorithms take a setting, or nothing if any run does."""
    users = algorithms_using(name)
    others = [algorithm for algorithm in ALGORITHMS if algorithm not in users]
    if not (users and others):
        return ""
    if len(others) < len(users):
        return f"Not for {', '.join(others)}."
    return f"Only for {', '.join(users)}."


def without_defaults(values: Mapping[str, object]) -> dict[str, object]:
    """Keep only the values that were changed. Flower's run config lists every setting."""
    declared = all_declarations()
    return {n: v for n, v in values.items() if n not in declared or v != declared[n].default}
