"""Takes a run directory from its last checkpoint to its last round."""

from collections.abc import Mapping
from pathlib import Path

from server_app import simulated_data
from server_app.discovery import probe_simulation, site_summaries
from server_app.initial_model import initial_model
from server_app.resuming import check_continues, first_checkpoint
from server_app.run import checkpoints
from server_app.run.checkpoints import Checkpoint
from server_app.run.directory import ClientFacts, RunDirectory, installed_versions
from server_app.run.events import Event, emit
from server_app.run.tracking import Track, tracking
from server_app.split_data import SplitData
from strategies.engine.failures import RunError
from strategies.engine.federation import Federation
from strategies.engine.network import Network
from strategies.engine.state import RoundMetrics, id_order
from strategies.protocol.messages import TaskConfig
from strategies.protocol.wire import pack_header
from strategies.registry import find_algorithm
from strategies.run_settings import RunSettings, is_given
from strategies.settings.schema import AUTO, Scalar
from task.common.errors import SettingsError
from task.common.log import log
from task.common.plugins import as_bundled
from task.data.agreement import agree
from task.data.spec import DataSpec


def run_job(network: Network, directory: RunDirectory) -> None:
    try:
        settings, spec = _settle(network, directory)
        checkpoint = checkpoints.recover_checkpoint(directory)
        if checkpoint is None:
            model = initial_model(settings, spec)
            checkpoint = first_checkpoint(directory, settings, model)
            checkpoints.save_checkpoint(directory, checkpoint)
        check_continues(directory, checkpoint, settings)
        checkpoint.settings = directory.portable(settings.flat())
        directory.write_config(checkpoint.settings)
        checkpoints.rewind_to(directory, checkpoint)
        if not checkpoint.needs_clients(settings.job.rounds):
            checkpoints.save_model(directory, checkpoint.state.model)
        else:
            with tracking(settings.job.tracker, directory) as track:
                _train(network, directory, settings, spec, checkpoint, track)
    finally:
        simulated_data.clear(directory)


def _settle(network: Network, directory: RunDirectory) -> tuple[RunSettings, DataSpec]:
    """Resolve the settings that depend on the federation and on the data."""
    values = directory.config()
    settings = RunSettings.resolve(values)
    if settings.split is None or settings.machine is None:
        spec = directory.info().spec
        if spec is None:
            config = _task_config(directory, settings, None)
            summaries = site_summaries(network, settings.training, config)
            model = settings.job.model if is_given(values, "model") else None
            spec = agree(summaries, model=model, image_size=settings.reading.image_size)
            directory.update_info(spec=spec)
        return RunSettings.resolve(values, spec), spec

    node = probe_simulation(network, settings.training, settings.machine.device)
    if is_given(values, "clients") and settings.split.clients != node.federation_size:
        raise SettingsError(
            f"clients is {settings.split.clients}, but the federation has {node.federation_size} "
            f"nodes. Add --federation-config num-supernodes={settings.split.clients}."
        )
    values |= {"clients": node.federation_size, "device": node.device}
    recorded = directory.info().spec
    if recorded and simulated_data.is_laid_out(directory):
        return RunSettings.resolve(values, recorded), recorded
    data = SplitData.load(values)
    data.settings.check_clients(data.ids)
    simulated_data.lay_out(directory, data)
    return data.settings, data.spec


def _task_config(
    directory: RunDirectory, settings: RunSettings, spec: DataSpec | None
) -> TaskConfig:
    machine = settings.machine
    return TaskConfig(
        model=_for_clients(settings.job.model, settings),
        spec=spec,
        reading=settings.reading.options(),
        seed=settings.training.seed,
        test_fraction=settings.reading.test_fraction,
        augment=settings.job.augment != "none",
        threads=settings.job.threads,
        export_facts=export_facts(directory.portable(settings.flat())),
        run_directory=str(directory.path) if machine else None,
        device=machine.device if machine else AUTO,
    )


def export_facts(config: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return the settings that an exported model carries with it."""
    return {"model": config["model"], "lr": config["lr"], "batch_size": config["batch-size"]}


def _for_clients(code: str, settings: RunSettings) -> str:
    """Simulated clients read a code file in the run directory, and sites in the app bundle."""
    return code if settings.machine else as_bundled(code)


def _train(
    network: Network,
    directory: RunDirectory,
    settings: RunSettings,
    spec: DataSpec,
    checkpoint: Checkpoint,
    track: Track,
) -> None:
    job, machine, state = settings.job, settings.machine, checkpoint.state
    info = directory.update_info(attempts=directory.info().attempts + 1)
    _introduce(settings, spec, state.progress.round, info.versions)
    config = pack_header(_task_config(directory, settings, spec))
    strategy = find_algorithm(job.algorithm)(select=None, **settings.training.flat())
    federation = Federation(
        network,
        _for_clients(job.algorithm, settings),
        settings.training,
        state,
        config,
        attempt=info.attempts,
        simulated=machine is not None,
        workers=machine.workers if machine else None,
    )
    emit(directory, Event(kind="trained", round=state.progress.round, rounds=job.rounds))
    try:
        for rows in strategy.run(federation, job.rounds, config):
            if len(info.clients) != len(state.progress.clients):
                info = directory.update_info(clients=_facts(checkpoint))
            if checkpoint.is_finished(job.rounds):
                checkpoints.save_model(directory, state.model)
            checkpoints.save_checkpoint(directory, checkpoint, rows)
            for row in rows:
                _announce(directory, row, job.rounds)
                track(row)
            emit(directory, Event(kind="trained", round=state.progress.round, rounds=job.rounds))
    except RunError:
        last = state.progress.pending
        if last and last.skipped:
            checkpoints.show_unscored(directory, last)
        raise


def _introduce(settings: RunSettings, spec: DataSpec, done: int, versions: dict[str, str]) -> None:
    job = settings.job
    span = f"{job.rounds} round{'s' * (job.rounds > 1)}"
    if 0 < done < job.rounds:
        span = f"rounds {done + 1} to {job.rounds}"
    data = settings.split.dataset if settings.split else spec.name or "the sites' data"
    if spec.name is None:
        log.info("%s", spec.sentence())
    log.info("%s with %s on %s, %s.", Path(job.algorithm).name, Path(job.model).name, data, span)
    if settings.training.local_seconds:
        log.info("With local-seconds, the steps depend on the clock: this run is not repeatable.")
    now = installed_versions()
    old = ", ".join(f"{name} {was}" for name, was in versions.items() if now.get(name) != was)
    if old:
        log.warning("This run began with %s, so its weights may differ in the last bits.", old)


def _facts(checkpoint: Checkpoint) -> dict[str, ClientFacts]:
    records = checkpoint.state.progress.clients
    return {c: ClientFacts(**records[c].model_dump()) for c in sorted(records, key=id_order)}


def _announce(directory: RunDirectory, row: RoundMetrics, rounds: int) -> None:
    log.info("%s", row.summary(rounds), extra={"quiet": True})
    figures = row.model_dump(include={"round", "global_accuracy", "personal_accuracy"})
    emit(directory, Event(kind="row", text=row.summary(rounds), rounds=rounds, **figures))
