"""Runs a job on a private SuperLink with Ray."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack

from novalayer.launch.control import Control, ControlError
from novalayer.launch.display import Display, say
from novalayer.launch.environment import free_port, new_workspace, ray_environment
from novalayer.launch.follow import CrashError, SubmittedRun, reporting
from novalayer.launch.guardian import guarded
from novalayer.launch.resources import (
    Resources,
    check_reachable,
    cluster_resources,
    local_resources,
)
from server_app import simulated_data
from server_app.initial_model import initial_model
from server_app.resuming import first_checkpoint
from server_app.run.checkpoints import recover_checkpoint, save_checkpoint
from server_app.run.directory import RunDirectory
from server_app.run.tracking import check_installed
from server_app.split_data import SplitData
from strategies.engine.failures import RunError
from strategies.run_settings import RunSettings
from task.common import SettingsError
from task.common.storage import Tensors, writing

RESTARTS = 2
_LOG = "superlink.log"


class Simulation:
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
        self._local = None if ray_address else local_resources(machine, self.data, self.model)

    def run(self, directory: RunDirectory) -> None:
        resources = self._local or cluster_resources(
            self._ray_address or "", directory.path, self._device, self.settings.job.threads
        )
        machine = {"device": resources.device, "workers": resources.workers}
        settings = RunSettings.resolve(directory.config() | machine, self.data.spec)
        with directory.locked("server"):
            if recover_checkpoint(directory) is None:
                save_checkpoint(directory, first_checkpoint(directory, settings, self.model))
            directory.write_config(settings.flat())
        with reporting(directory):
            self._run_with_restarts(directory, resources)

    def _run_with_restarts(self, directory: RunDirectory, resources: Resources) -> None:
        """Run to the end, and restart from the checkpoint if a worker or the SuperLink dies."""
        workers = f"{resources.workers} worker{'s' * (resources.workers > 1)}"
        say(f"Starting {workers} on {resources.device}.")
        for restart in range(RESTARTS + 1):
            try:
                simulated_data.lay_out(directory, self.data)
                self._attempt(directory, resources)
                return
            except CrashError as crash:
                if restart == RESTARTS:
                    raise RunError(
                        f"{crash} {RESTARTS} restarts did not help. If memory is short, use fewer "
                        f"workers. The details are in {directory.logs / _LOG}."
                    ) from crash
                count = f"{restart + 1} of {RESTARTS}"
                say(f"{crash} Restarting from the checkpoint ({count}).", warning=True)
            finally:
                simulated_data.clear(directory)

    def _attempt(self, directory: RunDirectory, resources: Resources) -> None:
        threads = self.settings.job.threads
        config = resources.federation(len(self.data.ids), threads, own_ray=not self._ray_address)
        workspace = new_workspace()
        log_path = directory.logs / _LOG
        control = Control(workspace / "flwr", free_port())
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, workspace, ignore_errors=True)
            control.write_config()
            with writing(log_path):
                log = stack.enter_context(log_path.open("ab"))
            command = simulation_command(control.port)
            environment = ray_environment(workspace, self._ray_address) | resources.environment()
            # The workspace is the working directory too, so that workers import nothing from here.
            superlink = stack.enter_context(
                guarded(command, delete_after=workspace, env=environment, cwd=workspace, stdout=log)
            )
            display = stack.enter_context(Display().shown())
            try:
                control.wait_until_up(superlink)
                run = SubmittedRun(control, directory, config)
            except ControlError as error:
                raise CrashError(f"{error} See {log_path}.") from error
            run.follow(display, lambda: superlink.poll() is None)


def simulation_command(port: int) -> list[str]:
    return [
        *("flower-superlink", "--insecure", "--simulation"),
        *("--disable-runtime-dependency-installation", "--host", "127.0.0.1", "--port", str(port)),
    ]
