"""Checks simulated runs, and does them one after another on a federation that stays warm."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Self

from client_app.joining import introduce
from client_app.store import FROZEN
from novalayer.launch.display import Display, say
from novalayer.launch.follow import CrashError, reporting
from novalayer.launch.host.handle import LOG, Host, Order
from novalayer.launch.resources import Machine, Resources, check_reachable, cluster_resources
from novalayer.report import write_report
from server_app import simulated_data
from server_app.data_source import DataSource
from server_app.initial_model import initial_model
from server_app.resuming import first_checkpoint
from server_app.run.checkpoints import recover_checkpoint, save_checkpoint
from server_app.run.directory import RunDirectory
from server_app.run.tracking import check_installed
from server_app.simulated_data import SimulatedData
from strategies.engine.failures import RunError
from strategies.run_settings import RunSettings
from task.common import SettingsError, Tensors
from task.data.samples import REVISION
from task.data.spec import DataSpec

RESTARTS = 2


@dataclass(frozen=True)
class Simulation:
    """A run whose settings, data and model have been checked. Nothing is written yet."""

    data: SimulatedData
    model: Tensors
    local: Resources | None


class Simulator:
    """As a context, it ends all that it started.

    With `many` runs to come, each one's report is drawn while the next one trains, and none
    counts the workers' start in the seconds of its first round. `revision` names the rules by
    which its new runs read and split their data.
    """

    def __init__(
        self, ray_address: str | None = None, *, many: bool = False, revision: int = REVISION
    ) -> None:
        self.ray_address, self._many = ray_address, many
        self._source, self._machine = DataSource(revision), Machine()
        self._host: Host | None = None
        self._clusters: dict[tuple[str, int], Resources] = {}
        self._checked: set[object] = set()
        self._chores: list[Callable[[], object]] = [partial(import_module, "novalayer.report.page")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stop_host()
        if error_type is None and self._many:
            self._do_chores()

    def check(
        self,
        given: Mapping[str, object],
        model: Tensors | None = None,
        spec: DataSpec | None = None,
    ) -> Simulation:
        provisional = RunSettings.resolve(given)
        if provisional.machine is None:
            raise SettingsError(
                "expected-sites is for `novalayer deploy submit`; `run` is a simulation."
            )
        check_installed(provisional.job.tracker)
        if self.ray_address:
            check_reachable(self.ray_address)
        elif self._host is None:
            self._host = Host(self._machine.guess(provisional))
        data = simulated_data.load(given, self._source if self._many else None, spec)
        if data.checks and given.get("dataset") not in self._checked:
            self._checked.add(given.get("dataset"))
            data.checks.show()
        model = model or initial_model(data.settings, data.spec, data.example())
        local = None if self.ray_address else self._machine.resources(data.settings, model)
        return Simulation(data, model, local)

    def run(self, simulation: Simulation, directory: RunDirectory) -> None:
        data = simulation.data
        resources = simulation.local or self._cluster(data.settings, directory)
        self._host_with(resources)
        machine = {"device": resources.device, "workers": resources.workers}
        settings = RunSettings.resolve(directory.config() | machine, data.spec)
        training = settings.training
        is_timed = self._many or training.round_timeout or training.local_seconds
        frozen_file, revision = directory.path / FROZEN, directory.info().format
        order = Order(
            directory=directory.path,
            clients=list(
                introduce(
                    settings, data.spec, resources.device, data.clients(), frozen_file, revision
                )
            ),
            patience=training.join_timeout if is_timed or self.ray_address else 0,
        )
        with directory.locked("server"):
            if recover_checkpoint(directory) is None:
                save_checkpoint(directory, first_checkpoint(directory, settings, simulation.model))
            directory.write_config(settings.flat())
        with reporting(directory):
            self._run_with_restarts(order, data, resources)
            if self._many:
                directory.report.unlink(missing_ok=True)  # A resume then knows that it is due.
                self._chores.append(partial(write_report, directory))
            else:
                self._stop_host()
                write_report(directory)

    def _run_with_restarts(self, order: Order, data: SimulatedData, resources: Resources) -> None:
        """Run to the end, and restart from the checkpoint if a worker or their host dies."""
        directory = RunDirectory(order.directory)
        workers = f"{resources.workers} worker{'s' * (resources.workers > 1)}"
        say(f"Starting {workers} on {resources.device}.")
        for restart in range(RESTARTS + 1):
            try:
                self._attempt(order, data, resources)
                return
            except CrashError as crash:
                if restart == RESTARTS:
                    raise RunError(
                        f"{crash} {RESTARTS} restarts did not help. If memory is short, use fewer "
                        f"workers. The details are in {directory.logs / LOG}."
                    ) from crash
                count = f"{restart + 1} of {RESTARTS}"
                say(f"{crash} Restarting from the checkpoint ({count}).", warning=True)

    def _attempt(self, order: Order, data: SimulatedData, resources: Resources) -> None:
        directory = RunDirectory(order.directory)
        try:
            host = self._host_with(resources)
            simulated_data.lay_out(directory, data)
            with Display().shown() as display:
                host.run(order, display, meanwhile=self._do_chores)
        except BaseException:
            self._stop_host()
            raise
        finally:
            simulated_data.clear(directory)

    def _cluster(self, settings: RunSettings, directory: RunDirectory) -> Resources:
        assert settings.machine is not None
        assert self.ray_address is not None
        wanted = settings.machine.device, settings.job.threads
        if wanted not in self._clusters:
            self._clusters[wanted] = cluster_resources(self.ray_address, directory.path, *wanted)
        return self._clusters[wanted]

    def _host_with(self, resources: Resources) -> Host:
        if self._host is None or self._host.resources != resources:
            self._stop_host()
            self._host = Host(resources)
        return self._host

    def _stop_host(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.pop()()
