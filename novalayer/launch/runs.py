"""Starts and resumes runs: takes their directories, and hands over to a simulation."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from client_app.store import ClientStore
from novalayer.launch.display import say
from novalayer.launch.follow import show_results
from novalayer.launch.simulation import Simulator
from novalayer.report import write_report
from server_app.resuming import check_continues, with_changes
from server_app.run.checkpoints import Checkpoint, recover_checkpoint, rewind_to, save_results
from server_app.run.directory import RunDirectory, default_path, refuse_if_used
from server_app.simulated_data import check_unchanged
from strategies.run_settings import RunSettings
from task.common.errors import DamagedFileError, NovalayerError
from task.common.storage import load_tensors


def start_simulation(
    given: Mapping[str, object], out: Path | None, simulator: Simulator
) -> RunDirectory:
    out = (out or default_path(RunSettings.resolve(given).job.algorithm)).expanduser()
    refuse_if_used(out)
    if simulator.ray_address and given.get("workers", "auto") != "auto":
        say("workers is ignored: the whole Ray cluster is used.", warning=True)
    simulation = simulator.check(given)
    directory = RunDirectory.create(out, simulation.data.settings.flat())
    say(f"Writing the run to {directory.path}")
    with directory.locked("launcher"):
        try:
            simulator.run(simulation, directory)
        except NovalayerError:
            if not directory.checkpoints.exists():  # Nothing began, so free `out` for another try.
                shutil.rmtree(directory.path, ignore_errors=True)
            raise
    return directory


def resume_simulation(
    directory: RunDirectory, changes: Mapping[str, object], simulator: Simulator
) -> None:
    with directory.locked("launcher"):
        values, checkpoint = reopen(directory, changes)
        if not show_if_finished(directory, values, checkpoint):
            model = checkpoint.state.model if checkpoint else None
            simulation = simulator.check(values, model, directory.info().spec)
            check_unchanged(directory, simulation.data)
            directory.write_config(simulation.data.settings.flat())
            simulator.run(simulation, directory)


def reopen(
    directory: RunDirectory, changes: Mapping[str, object]
) -> tuple[dict[str, object], Checkpoint | None]:
    """Return the settings to go on with, and the checkpoint to go on from."""
    values = with_changes(directory.config(), changes)
    settings = RunSettings.resolve(values, directory.info().spec)

    def verify_client_states(checkpoint: Checkpoint) -> None:
        for client, record in checkpoint.state.progress.clients.items():
            store = ClientStore(directory.clients / client)
            if record.version and not store.is_reset:
                try:
                    load_tensors(store.state_path(record.version))
                except DamagedFileError as error:
                    hint = f"`novalayer reset {directory.path} --client {client}`"
                    raise DamagedFileError(f"{error} ({hint} would give up that state.)") from error

    with directory.locked("server"):
        checkpoint = recover_checkpoint(directory, verify_client_states if settings.split else None)
        if checkpoint:
            check_continues(directory, checkpoint, settings)
    return values, checkpoint


def show_if_finished(
    directory: RunDirectory, values: Mapping[str, object], checkpoint: Checkpoint | None
) -> bool:
    """If nothing is left to train, restore the results from the checkpoint and say so."""
    rounds = RunSettings.resolve(values, directory.info().spec).job.rounds
    if checkpoint is None or checkpoint.needs_clients(rounds):
        return False
    if checkpoint.state.progress.stopped_early:
        say("This run has finished: its patience ran out.")
    else:
        say(f"This run has finished its {rounds} rounds. A larger --rounds extends it.")
    with directory.locked("server"):
        rewind_to(directory, checkpoint)
        save_results(directory, checkpoint.state)
        directory.write_config({**directory.config(), "rounds": rounds})
    write_report(directory)
    show_results(directory)
    return True
