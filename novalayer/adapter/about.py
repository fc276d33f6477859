"""What our SuperLink answers beyond Flower's Fleet API."""

from pydantic import BaseModel, Field

METHOD = "/novalayer.Server/About"
"""Needs no signature. Flower refuses a wrong clock or key without saying how they are wrong."""

REPEAT = ("novalayer-repeat", "1")
"""On a pull: give the last message again, until it is answered or confirmed. If there is no
message, wait up to `HOLD_SECONDS` for one."""
HOLD_SECONDS = 10.0

STAGE = ("novalayer-stage", "1")
"""On a push: take the reply's parts, and tell the ServerApp nothing yet."""

LATE = 1
"""The result of a push whose reply was discarded, because its message had expired."""

LARGEST_PART = 32 << 20
"""gRPC refuses more by its declared size. Flower cuts tensors into parts of 5 MB."""

# Flower takes a signature whose time is within these seconds of its own.
MOST_AHEAD, MOST_BEHIND = 5, 305


class About(BaseModel):
    """The answer to a public key."""

    time: float = Field(allow_inf_nan=False)
    version: str = Field(pattern=r"^[\w.+!-]{1,40}$")
    protocol: int
    knows_key: bool
