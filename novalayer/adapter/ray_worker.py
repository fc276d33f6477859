"""A Ray worker. Flower's own actor would have it import a web server and a database library."""

import copy
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from flwr.app import ArrayRecord, Context, Message

Preparation = Callable[[], None]
Records = dict[str, ArrayRecord]


class Call(NamedTuple):
    """What a worker is sent. It is one argument, since Ray pickles each by itself."""

    bare: bytes
    arrays: Records | list[Any]
    """The message's arrays, or a reference to them in Ray's store."""
    context: Context
    setup: list[Any]
    """A reference to a function, if any, which the worker calls first if it is new."""


def take_apart(message: Message) -> tuple[bytes, Records]:
    """Return a message without its arrays, pickled, and its arrays.

    Ray's own pickler calls back into Python for each object, and a batch has hundreds.
    """
    if not message.has_content():
        return pickle.dumps(message), {}
    records = {key: r for key, r in message.content.items() if isinstance(r, ArrayRecord)}
    bare = copy.copy(message)
    bare.content = message.content.copy()
    for key in records:
        del bare.content[key]
    return pickle.dumps(bare), records


def put_together(bare: bytes, records: Records) -> Message:
    """Undo `take_apart`."""
    message: Message = pickle.loads(bare)
    if records:
        message.content.update(records)
    return message


class ClientAppActor:
    """Answers messages with a ClientApp, and keeps the last broadcast for the next message."""

    def __init__(self, prepare: Preparation, app: Any) -> None:
        prepare()
        self._app = app
        self._shared: list[Any] = []
        self._setup: list[Any] = []
        self._records: Records = {}

    def run(self, call: Call) -> tuple[bytes, Records]:
        """Return the reply, taken apart."""
        bare, arrays, context, setup = call
        if setup != self._setup:
            ray.get(setup[0])()
            self._setup = setup
        if isinstance(arrays, list):
            if arrays != self._shared:
                self._records, self._shared = ray.get(arrays[0]), arrays
            arrays = self._records
        return take_apart(self._app(put_together(bare, arrays), context))
