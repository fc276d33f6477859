"""Follows a submitted run, and says how it ended. `flwr run` itself exits 0 whatever happens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from novalayer.launch.control import Control, ControlError
from novalayer.launch.display import Display, say
from novalayer.report import write_report
from novalayer.report.baseline import baseline_lines, shortfalls
from novalayer.report.headline import details
from novalayer.results import final_row, load_run
from server_app.run.caveats import worse_than_chance_note
from server_app.run.directory import RunDirectory
from server_app.run.events import Event, EventReader
from strategies.engine.failures import DivergedError, RunError, UnresumableError
from strategies.engine.state import Outcome, RoundMetrics
from task.common import NovalayerError

_POLL_SECONDS = 0.1
# Asking Flower costs a process, so do it only while the ServerApp is silent.
_STATUS_SECONDS = 20.0


class CrashError(RunError):
    """A process of Flower or Ray died, and a restart from the checkpoint may succeed."""


_ENDINGS = {
    "failed": RunError,
    "broke": RunError,
    "diverged": DivergedError,
    "crashed": CrashError,
    "unresumable": UnresumableError,
}


def has_finished(event: Event) -> bool:
    """Tell whether this is a run's last event, and raise if it says that the run has failed."""
    if event.kind in _ENDINGS:
        raise _ENDINGS[event.kind](event.text)
    return event.kind == "finished"


class SubmittedRun:
    def __init__(self, control: Control, directory: RunDirectory) -> None:
        self._control = control
        self._directory = directory
        self._events = EventReader(directory)
        self.id = control.submit(directory)

    def follow(self, display: Display, superlink_alive: Callable[[], bool]) -> None:
        """Return when the run has finished, or raise with the cause."""
        started = False
        asked = time.monotonic()
        while True:
            # Check the processes first, so as not to miss a dying ServerApp's last event.
            alive = superlink_alive()
            gone = started and not self._directory.is_locked("server")
            for event in self._events.read():
                display.show(event)
                started = True
                if event.kind == "broke" and self._was_cut_off():
                    raise self._cause()
                if has_finished(event):
                    return
            if not alive:
                raise CrashError("The SuperLink has stopped.")
            if gone:
                raise self._cause()
            if not started and time.monotonic() - asked > _STATUS_SECONDS:
                started = self._status()[0].startswith("finished")
                asked = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _was_cut_off(self) -> bool:
        """A ServerApp sees only a broken connection if its run is stopped or its SuperLink dies."""
        return not self._control.is_listening() or self._status()[0] == "finished:stopped"

    def _cause(self) -> RunError:
        """Ask Flower why a ServerApp ended without a last event."""
        for _ in range(2):  # Flower may not have noticed yet.
            if not self._control.is_listening():
                return CrashError("The SuperLink has stopped.")
            try:
                status, details = self._status()
            except ControlError as error:
                return CrashError(str(error))
            if status == "finished:stopped":
                return RunError("The run was stopped.")
            if status == "finished:failed":  # The details are only shown, less Flower's preamble.
                return RunError(details.partition("with exception: ")[2] or details)
        return CrashError("The ServerApp's process has died.")

    def _status(self) -> tuple[str, str]:
        """Return Flower's code for the run's state, such as `finished:failed`, and its details."""
        [run] = self._control.flwr("list", "--run-id", self.id)["runs"]
        return run["status"], run["status-details"]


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
            write_report(directory)
        if isinstance(error, UnresumableError) or not directory.metrics.exists():
            raise
        raise RunError(f"{error}\n{hint}") from error
    show_results(directory)


def show_results(directory: RunDirectory) -> None:
    row = RoundMetrics.model_validate(directory.rows()[-1])
    opening = f"After round {row.round}"
    if directory.result.exists():
        outcome = Outcome.model_validate_json(directory.result.read_bytes())
        if outcome.kept:
            ending = "Stopped early" if outcome.stopped_early else "Finished"
            kept = f"kept round {outcome.kept.round}, which has the lowest validation loss"
            say(f"{ending} after round {row.round}, and {kept}.")
            row, opening = outcome.kept, "On the test samples"
    say(f"{opening}: {', '.join(row.headlines()) or 'no samples were scored'}.")
    run, spec = load_run(directory.path), directory.info().spec
    for line in (*details(run), *baseline_lines(run, spec)):
        say(line)
    reversed_sites = worse_than_chance_note(final_row(run), run.names) if final_row(run) else ""
    for warning in filter(None, (reversed_sites, *shortfalls(run, spec))):
        say(warning, warning=True)
    say(f"Report: {directory.report}")
