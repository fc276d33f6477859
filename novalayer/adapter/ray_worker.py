"""A Ray worker. Flower's own actor would have it import a web server and a database library."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import ray
from flwr.app import ArrayRecord, Message

Preparation = Callable[[], None]
Records = dict[str, ArrayRecord]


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

    def run(
        self, bare: bytes, arrays: Records | list[Any], context: bytes, setup: list[Any]
    ) -> tuple[bytes, Records]:
        """Answer a message that was taken apart. A list of `arrays` refers to Ray's store.

        If `setup` has a new reference, the function that it refers to is called first.
        """
        if setup != self._setup:
            ray.get(setup[0])()
            self._setup = setup
        if isinstance(arrays, list):
            if arrays != self._shared:
                self._records, self._shared = ray.get(arrays[0]), arrays
            arrays = self._records
        return take_apart(self._app(put_together(bare, arrays), pickle.loads(context)))
