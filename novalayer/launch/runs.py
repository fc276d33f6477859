"""Starts and resumes runs: checks everything, hands over to Flower, and reports the outcome."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from client_app.store import ClientStore
from novalayer.launch.cluster import check_reachable, cluster_resources
from novalayer.launch.display import say
from novalayer.launch.resources import Resources, local_resources
from novalayer.launch.simulation import simulate
from server_app.initial_model import initial_model
from server_app.resuming import check_continues, first_checkpoint, with_changes
from server_app.run import checkpoints
from server_app.run.checkpoints import Checkpoint, recover_checkpoint
from server_app.run.directory import RunDirectory, default_path, refuse_if_used
from server_app.run.tracking import check_installed
from server_app.simulated_data import check_unchanged
from server_app.split_data import SplitData
from strategies.engine.failures import DivergedError, RunError
from strategies.run_settings import RunSettings
from task.common.errors import DamagedFileError, NovalayerError, SettingsError
from task.common.storage import Tensors, load_tensors


class _Simulation:
    """A simulation whose settings, data and model have been checked. Nothing is written yet."""

    def __init__(
        self, given: Mapping[str, object], ray_address: str | None, model: Tensors | None = None
    ) -> None:
        provisional = RunSettings.resolve(given)
        machine = provisional.machine
        if machine is None:
            raise SettingsError(
                "expected-sites is for `novalayer deploy submit`; `run` is a simulation."
            )
        check_installed(provisional.job.tracker)
        if ray_address:
            check_reachable(ray_address)
        self._ray_address, self._device = ray_address, machine.device
        self.data = SplitData.load(given)
        self.settings = self.data.settings
        self.settings.check_clients(self.data.ids)
        self.model = model or initial_model(self.settings, self.data.spec)
        self._resources: Resources | None = None
        if not ray_address:
            self._resources = local_resources(
                machine.device,
                machine.workers,
                clients=len(self.data.ids),
                threads=self.settings.job.threads,
                model_bytes=sum(tensor.nbytes for tensor in self.model.values()),
            )

    def run(self, directory: RunDirectory) -> None:
        threads, address = self.settings.job.threads, self._ray_address
        resources = self._resources or cluster_resources(
            address or "", directory.path, self._device, threads
        )
        machine = {"device": resources.device, "workers": resources.workers}
        settings = RunSettings.resolve(directory.config() | machine, self.data.spec)
        with directory.locked("server"):
            if recover_checkpoint(directory) is None:
                checkpoints.save_checkpoint(
                    directory, first_checkpoint(directory, settings, self.model)
                )
            directory.write_config(settings.flat())
        with reporting(directory):
            simulate(directory, self.data, resources, threads=threads, ray_address=address)


def start_simulation(
    given: Mapping[str, object], out: Path | None, ray_address: str | None = None
) -> RunDirectory:
    out = (out or default_path(RunSettings.resolve(given).job.algorithm)).expanduser()
    refuse_if_used(out)
    if ray_address and given.get("workers", "auto") != "auto":
        say("workers is ignored: Flower uses the whole Ray cluster.", warning=True)
    simulation = _Simulation(given, ray_address)
    directory = RunDirectory.create(out, simulation.settings.flat())
    say(f"Writing the run to {directory.path}")
    with directory.locked("launcher"):
        try:
            simulation.run(directory)
        except NovalayerError:
            if not directory.checkpoints.exists():  # Nothing began, so free `out` for another try.
                shutil.rmtree(directory.path, ignore_errors=True)
            raise
    return directory


def resume_simulation(
    directory: RunDirectory, changes: Mapping[str, object], ray_address: str | None = None
) -> None:
    with directory.locked("launcher"):
        values, checkpoint = reopen(directory, changes)
        if not show_if_finished(directory, values, checkpoint):
            model = checkpoint.state.model if checkpoint else None
            simulation = _Simulation(values, ray_address, model)
            check_unchanged(directory, simulation.data)
            directory.write_config(simulation.settings.flat())
            simulation.run(directory)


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
    say(f"This run has finished its {rounds} rounds. A larger --rounds extends it.")
    with directory.locked("server"):
        checkpoints.rewind_to(directory, checkpoint)
        checkpoints.save_model(directory, checkpoint.state.model)
        directory.write_config({**directory.config(), "rounds": rounds})
    _write_report(directory)
    _show_results(directory)
    return True


@contextmanager
def reporting(directory: RunDirectory) -> Iterator[None]:
    """Say how the run in the block ended. One that stopped early gets a report of what it has."""
    hint = f"`novalayer resume {directory.path}` continues from the last checkpoint."
    try:
        yield
    except KeyboardInterrupt:
        say(f"Stopped. {hint}")
        raise
    except RunError as error:
        with suppress(NovalayerError):
            _write_report(directory)
        if isinstance(error, DivergedError) or not directory.metrics.exists():
            raise
        raise RunError(f"{error}\n{hint}") from error
    _show_results(directory)


def _write_report(directory: RunDirectory) -> None:
    from novalayer.report.page import write_report  # matplotlib is slow to import.

    write_report(directory)


def _show_results(directory: RunDirectory) -> None:
    last = directory.rows()[-1]
    accuracies = {kind: last[f"{kind}_accuracy"] for kind in ("global", "personal")}
    scores = [f"{k} accuracy {value:.4f}" for k, value in accuracies.items() if value is not None]
    say(f"After round {last['round']}: {', '.join(scores) or 'no samples were scored'}.")
    say(f"Report: {directory.report}")
