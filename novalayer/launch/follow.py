"""Follows a submitted run to its end. `flwr run` itself exits 0 whatever happens."""

import time
from collections.abc import Callable

from novalayer.launch.control import Control, ControlError
from novalayer.launch.display import Display
from server_app.run.directory import RunDirectory
from server_app.run.events import EventReader
from strategies.engine.failures import DivergedError, RunError

_POLL_SECONDS = 0.1
# Asking Flower costs a process, so do it only while the ServerApp is silent.
_STATUS_SECONDS = 20.0


class CrashError(RunError):
    """A process of Flower or Ray died, and a restart from the checkpoint may succeed."""


_ENDINGS = {"failed": RunError, "broke": RunError, "diverged": DivergedError, "crashed": CrashError}


def follow(
    directory: RunDirectory,
    events: EventReader,
    control: Control,
    run_id: str,
    *,
    display: Display,
    superlink_alive: Callable[[], bool],
) -> None:
    """Return when the run has finished, or raise with the cause."""
    started = False
    asked = time.monotonic()
    while True:
        # Check the processes before reading, so that a dying ServerApp's last event is not missed.
        alive = superlink_alive()
        gone = started and not directory.is_locked("server")
        for event in events.read():
            display.show(event)
            started = True
            if event.kind == "finished":
                return
            if event.kind == "broke" and _was_cut_off(control, run_id):
                raise _cause(control, run_id)
            if event.kind in _ENDINGS:
                raise _ENDINGS[event.kind](event.text)
        if not alive:
            raise CrashError("The SuperLink has stopped.")
        if gone:
            raise _cause(control, run_id)
        if not started and time.monotonic() - asked > _STATUS_SECONDS:
            started = control.status(run_id)[0].startswith("finished")
            asked = time.monotonic()
        time.sleep(_POLL_SECONDS)


def _was_cut_off(control: Control, run_id: str) -> bool:
    """A ServerApp whose run is stopped, or whose SuperLink dies, sees only a broken connection."""
    return not control.is_listening() or control.status(run_id)[0] == "finished:stopped"


def _cause(control: Control, run_id: str) -> RunError:
    """Ask Flower why a ServerApp ended without a last event."""
    for _ in range(2):  # Flower may not have noticed yet.
        if not control.is_listening():
            return CrashError("The SuperLink has stopped.")
        try:
            status, details = control.status(run_id)
        except ControlError as error:
            return CrashError(str(error))
        if status == "finished:stopped":
            return RunError("The run was stopped.")
        if status == "finished:failed":  # The details are only shown, less Flower's preamble.
            return RunError(details.partition("with exception: ")[2] or details)
    return CrashError("The ServerApp's process has died.")
