"""Turns a step's failure into an error reply that reveals no data."""

import ctypes
import errno
import sys
from bdb import BdbQuit
from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict

from client_app.policy.boundary import Boundary
from strategies.protocol.messages import DESCRIBE, JOIN, Failure, QueryError
from strategies.protocol.reasons import BadMessageError
from task.common import log
from task.common.errors import DataError, RefusalError, SettingsError, StorageError

_LIBC = ctypes.CDLL(None)


def answer_safely(
    work: Callable[[], RecordDict], message: Message, context: Context, boundary: Boundary
) -> RecordDict | Error:
    """Return the result of `work`, or as much of its error as the boundary lets leave."""
    c_errno = ctypes.c_int.in_dll(_LIBC, "errno")
    c_errno.value = 0
    try:
        return work()
    except BdbQuit:  # With workers = 0, quitting the debugger ends the run.
        raise
    except (RefusalError, BadMessageError, SettingsError) as error:
        code, reason = Failure.REFUSED, str(error)
        log.warning("Refused the server's %s message: %s", message.metadata.message_type, reason)
    except Exception as error:
        code = Failure.MACHINE if _is_machine_failure(error, c_errno.value) else Failure.RAISED
        log.error("%s", error, exc_info=not isinstance(error, StorageError | DataError))
        reason = boundary.explain(error)
    name = context.node_config.get("name", context.node_config.get("partition-id"))
    return error_for(message, code, reason, name)


def error_for(message: Message, code: Failure, reason: str, name: object) -> Error:
    """Return the error to reply with. Before a node has joined, it carries the node's `name`."""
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
