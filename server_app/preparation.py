"""The start of a run: its first checkpoint, and what a resume may change."""

from collections.abc import Mapping
from pathlib import Path

from server_app.checkpoints import Checkpoint
from strategies.registry import find_algorithm
from strategies.settings.run import RunSettings
from strategies.settings.schema import AUTO
from strategies.state import Ledger, ServerState
from task.errors import RefusalError, SettingsError
from task.samples import DataSpec
from task.seeds import derive_rng
from task.storage import Tensors

CHANGEABLE = (
    *("rounds", "eval-every", "workers", "device", "data-dir", "sites"),
    *("min-clients", "max-skipped-rounds", "round-timeout", "join-timeout"),
)
"""The settings that say how long and where a run goes, and not what it learns."""


def initial_model(settings: RunSettings, spec: DataSpec) -> Tensors:
    """Build the starting weights, and check that the algorithm can work with this model."""
    import numpy as np

    from task.definition import Task
    from task.learner import CPU, Learner
    from task.models import find_model

    factory = find_model(settings.job.model)
    blank = np.zeros((1, *spec.input_shape), np.float32), np.zeros(1, np.int64)
    holds_out = settings.split is None or settings.split.test_fraction > 0
    task = Task(
        lambda: factory(spec.input_shape, len(spec.classes)), blank, blank if holds_out else None
    )
    rule_type = find_algorithm(settings.job.algorithm).rule_type
    try:
        learner = Learner(task, CPU, derive_rng(settings.training.seed, "model"))
        rule_type(settings.training, learner, "", 0, {}, {}).describe()
        return learner.weights()
    except RefusalError as error:
        raise SettingsError(
            f"{settings.job.algorithm} cannot train {settings.job.model}: {error}."
        ) from None


def first_checkpoint(run: str, settings: RunSettings, model: Tensors) -> Checkpoint:
    return Checkpoint(ServerState(model, ledger=Ledger(run=run)), settings.flat())


def with_changes(config: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Apply what was asked for on resuming."""
    for name, value in changes.items():
        if name not in CHANGEABLE and str(value) != str(config.get(name)):
            raise SettingsError(
                f"{name} cannot change within a run. A resume takes {', '.join(CHANGEABLE)}."
            )
    if "sites" in changes and bool(changes["sites"]) != bool(config.get("sites")):
        raise SettingsError("A run cannot move between simulation and sites.")
    return {**config, **changes}


def check_continues(checkpoint: Checkpoint, settings: RunSettings) -> None:
    """Refuse settings under which the rounds to come would not continue those before."""
    now, done = settings.flat(), checkpoint.state.ledger.round
    for name, before in checkpoint.settings.items():
        if name not in CHANGEABLE and now.get(name) != before:
            raise SettingsError(
                f"config.toml has {name} = {now.get(name, AUTO)}, but this run was trained with "
                f"{before}. Change it back, or start a new run."
            )
    if settings.job.rounds < done:
        raise SettingsError(f"rounds must be at least {done}, which this run has already done.")


def with_absolute_paths(values: Mapping[str, object]) -> dict[str, object]:
    """Fix the paths now: the ServerApp has another working directory, and another home."""
    paths = {name: Path(str(values[name])) for name in ("data-dir",) if name in values}
    return {**values, **{name: str(path.expanduser().resolve()) for name, path in paths.items()}}
