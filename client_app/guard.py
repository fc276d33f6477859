"""Wraps a handler so that it ends in time, and so that its failures reveal no data."""

import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flwr.app import Error, Message, RecordDict

from strategies.protocol.messages import Failure
from strategies.protocol.wire import BadMessageError
from task.common.errors import DataError, RefusalError, SettingsError, StorageError
from task.common.log import log
from task.common.plugins import describe_error


class _OutOfTime(BaseException):
    """Not an `Exception`, so that the interrupted code cannot swallow it."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupt a handler that hangs, which would otherwise block its node for good."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _OutOfTime:
        raise RefusalError("no reply before the deadline") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def answer(
    message: Message, work: Callable[[], RecordDict], *, name: object, simulated: bool
) -> Message:
    """Reply with the result of `work`, or with an error that is safe to send."""
    try:
        return Message(work(), reply_to=message)
    except (RefusalError, BadMessageError, SettingsError) as error:
        code, reason = Failure.REFUSED, str(error)
        log.warning("Refused the server's %s message: %s", message.metadata.message_type, reason)
    except Exception as error:
        explained = isinstance(error, StorageError | DataError)
        log.error("%s", error, exc_info=not explained)
        code = Failure.MACHINE if _is_the_machines(error) else Failure.RAISED
        reason = _in_full(error) if simulated else _without_details(error)
    if name is not None and message.metadata.message_type.startswith("query"):
        reason = f"{name} says: {reason}"
    return Message(Error(int(code), reason), reply_to=message)


def _is_the_machines(error: Exception) -> bool:
    """Tell a full disk, a lack of memory or a GPU's failure from a fault of the client's."""
    words = (
        "OutOfMemory|AcceleratorError|CUDA error|CUBLAS_STATUS|CUDNN_STATUS|can't allocate memory"
    )
    return isinstance(error, StorageError | MemoryError) or bool(
        re.search(words, f"{_kind(error)} {error}")
    )


def _kind(error: Exception) -> str:
    return type(error).__name__


def _in_full(error: Exception) -> str:
    if isinstance(error, StorageError | DataError):
        return str(error)
    return describe_error(error)


def _without_details(error: Exception) -> str:
    if isinstance(error, StorageError):
        return "it cannot write to its state directory; the site's log has the cause"
    if isinstance(error, DataError):
        return error.public or "it cannot read its data; the site's log has the cause"
    return f"it raised {_kind(error)}; the site's log has the cause"
