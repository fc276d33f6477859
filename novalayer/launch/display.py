"""Shows a run's progress: a live bar on a terminal, and plain lines otherwise."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from server_app.run.events import Event
from task.common import log

# Control characters, the marks that reorder a line, and what neither UTF-8 nor XML can hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Escape, as Python would, what could steer a terminal or break a page. Newlines stay."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(name: str) -> str:
    """Like `printable`, for a name in a table or a figure, which a newline would break too."""
    return printable(name).replace("\n", r"\n")


def say(text: str, *, warning: bool = False, on_stderr: bool = False) -> None:
    console = Console(stderr=warning or on_stderr, highlight=False, soft_wrap=True, emoji=False)
    prefix = "Warning: " if warning else ""
    console.print(prefix + printable(text), style="yellow" if warning else None, markup=False)


@contextmanager
def showing_log(*, on_stderr: bool = False) -> Iterator[None]:
    """Print our own log as plain sentences, not in Flower's format."""

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(record.getMessage(), warning=record.levelno >= logging.WARNING, on_stderr=on_stderr)

    before = log.handlers, log.propagate
    log.handlers, log.propagate = [Printer(logging.INFO)], False
    try:
        yield
    finally:
        log.handlers, log.propagate = before


@contextmanager
def without_log() -> Iterator[None]:
    """Hold back our own log."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


class Display:
    def __init__(self) -> None:
        console = Console()
        self._live = console.is_interactive
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[scores]}", markup=False),
            TimeRemainingColumn(),
            speed_estimate_period=math.inf,
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar = self._progress.add_task("starting", total=None, scores="")

    @contextmanager
    def shown(self) -> Iterator["Display"]:
        with self._progress if self._live else nullcontext():
            yield self

    def show(self, event: Event) -> None:
        if event.kind in ("note", "warning") or (event.kind == "row" and not self._live):
            self._print(event)
        elif event.kind == "row":
            if event.scores:
                self._progress.update(self._bar, scores=one_line(event.scores))
        elif event.kind == "trained":
            if self._progress.tasks[0].total is None:  # A resume starts further on.
                self._progress.reset(self._bar, completed=event.round, total=event.rounds)
            text = f"round {event.round}/{event.rounds}"
            self._progress.update(self._bar, description=text, completed=event.round)

    def _print(self, event: Event) -> None:
        if self._live:
            style = "yellow" if event.kind == "warning" else None
            self._progress.console.print(Text(printable(event.text)), style=style)
        else:
            say(event.text, warning=event.kind == "warning")
