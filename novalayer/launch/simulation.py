"""Runs a prepared run directory on a private SuperLink with Ray."""

import shutil
from contextlib import ExitStack

from novalayer.launch.control import Control, ControlError
from novalayer.launch.display import Display, say
from novalayer.launch.environment import free_port, new_workspace, ray_environment
from novalayer.launch.follow import CrashError, follow
from novalayer.launch.guardian import guarded
from novalayer.launch.resources import Resources
from server_app import simulated_data
from server_app.run.directory import RunDirectory
from server_app.run.events import EventReader
from server_app.split_data import SplitData
from strategies.engine.failures import RunError
from task.common.storage import writing

RESTARTS = 2
_LOG = "superlink.log"


def simulate(
    directory: RunDirectory,
    data: SplitData,
    resources: Resources,
    *,
    threads: int,
    ray_address: str | None,
) -> None:
    """Run to the end, and restart from the checkpoint if a worker or the SuperLink dies."""
    federation = resources.federation(len(data.ids), threads, own_ray=not ray_address)
    workers = f"{resources.workers} worker{'s' * (resources.workers > 1)}"
    say(f"Starting {workers} on {resources.device}.")
    for restart in range(RESTARTS + 1):
        try:
            simulated_data.lay_out(directory, data)
            _attempt(directory, federation, resources, ray_address)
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


def simulation_command(port: int) -> list[str]:
    return [
        *("flower-superlink", "--insecure", "--simulation"),
        *("--disable-runtime-dependency-installation", "--host", "127.0.0.1", "--port", str(port)),
    ]


def _attempt(
    directory: RunDirectory,
    federation: dict[str, object],
    resources: Resources,
    ray_address: str | None,
) -> None:
    workspace = new_workspace()
    log_path = directory.logs / _LOG
    control = Control(workspace / "flwr", free_port())
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, workspace, ignore_errors=True)
        control.write_config()
        with writing(log_path):
            log_file = stack.enter_context(log_path.open("ab"))
        # The workspace is the working directory too, so that workers import nothing from here.
        superlink = stack.enter_context(
            guarded(
                simulation_command(control.port),
                env=ray_environment(workspace, ray_address) | resources.environment(),
                cwd=workspace,
                stdout=log_file,
                delete_after=workspace,
            )
        )
        display = stack.enter_context(Display().shown())
        try:
            control.wait_until_up(superlink)
            events = EventReader(directory)
            run_id = control.submit(directory, federation)
        except ControlError as error:
            raise CrashError(f"{error} See {log_path}.") from error
        follow(
            directory,
            events,
            control,
            run_id,
            display=display,
            superlink_alive=lambda: superlink.poll() is None,
        )
