"""Wraps a handler so that it ends in time, and so that its failures reveal no data."""

import ctypes
import errno
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flwr.app import Context, Error, Message, RecordDict

from strategies.protocol.messages import DESCRIBE, JOIN, Failure, QueryError
from strategies.protocol.reasons import BadMessageError
from task.common import log
from task.common.errors import DataError, RefusalError, SettingsError, StorageError
from task.common.plugins import describe_error

IsSimulated = Callable[[], bool]
Work = Callable[[Message, Context, bool], RecordDict]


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


def answer(work: Work, is_simulated: IsSimulated, message: Message, context: Context) -> Message:
    """Reply with the result of `work`, or with an error that is safe to send."""
    simulated = is_simulated()
    c_errno = ctypes.c_int.in_dll(ctypes.CDLL(None), "errno")
    c_errno.value = 0
    try:
        return Message(work(message, context, simulated), reply_to=message)
    except (RefusalError, BadMessageError, SettingsError) as error:
        code, reason = Failure.REFUSED, str(error)
        log.warning("Refused the server's %s message: %s", message.metadata.message_type, reason)
    except Exception as error:
        code = Failure.MACHINE if _is_machine_failure(error, c_errno.value) else Failure.RAISED
        explained = isinstance(error, StorageError | DataError)
        log.error("%s", error, exc_info=not explained)
        in_full = str(error) if explained else describe_error(error)
        reason = in_full if simulated else _without_details(error)
    name = context.node_config.get("name", context.node_config.get("partition-id"))
    return Message(error_for(message, code, reason, name), reply_to=message)


def error_for(message: Message, code: Failure, reason: str, name: object) -> Error:
    """Before a node has joined, the server may not know its `name`."""
    if name is not None and message.metadata.message_type in (DESCRIBE, JOIN):
        reason = QueryError(name=str(name), text=reason).model_dump_json()
    return Error(int(code), reason)


def _is_machine_failure(error: Exception, c_errno: int) -> bool:
    """Tell a full disk, a lack of memory or a GPU's failure from a fault of the client's."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, RuntimeError):
        # Torch's CPU allocator, cuBLAS and cuDNN raise a plain RuntimeError. The first leaves
        # C's errno behind, and on a GPU every RuntimeError counts.
        is_typed = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
        return is_typed or c_errno == errno.ENOMEM or bool(torch.cuda.is_initialized())
    return isinstance(error, StorageError | MemoryError)


def _without_details(error: Exception) -> str:
    if isinstance(error, StorageError):
        return "it cannot write to its state directory; the site's log has the cause"
    if isinstance(error, DataError):
        return error.public or "it cannot read its data; the site's log has the cause"
    return f"it raised {type(error).__name__}; the site's log has the cause"
