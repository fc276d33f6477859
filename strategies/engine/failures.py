"""What ends a run, and what an error reply means."""

from flwr.app import Error

from strategies.protocol.messages import Failure, plain_text
from task.common.errors import NovalayerError


class RunError(NovalayerError):
    """The run cannot go on."""


class DivergedError(RunError):
    pass


class WorkerLostError(RunError):
    """A Ray worker died. Flower never replaces one, so only a restart helps."""


REPLY_LOST = 4
"""Flower's code for a reply that cannot be had."""

_LOSSES = {
    3: "the message was lost or expired",
    REPLY_LOST: "the reply was lost or expired",
    5: "the node went offline",
}
_UNKNOWN = 0


def is_loss(error: Error) -> bool:
    return error.code in _LOSSES


def reason_for(error: Error, *, client: str, simulated: bool) -> str:
    """Say why a client has no answer.

    In simulation, a failure of the machinery raises: it must not pass for dropout.
    """
    text = plain_text(error.reason or "") or f"error {error.code}"
    if is_loss(error):
        return _LOSSES[error.code]
    if not simulated or error.code in (Failure.REFUSED, Failure.RAISED):
        return text
    if "No module named" in text:
        raise RunError(f"The Ray workers cannot import the code: {text}")
    if error.code == _UNKNOWN:
        raise WorkerLostError(f"A Ray worker died while it served client {client}: {text[:300]}")
    raise RunError(f"Client {client} could not run: {text}")
