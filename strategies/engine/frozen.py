"""Leaves a model's frozen tensors out of the messages."""

from flwr.app import ArrayRecord

from strategies.engine.state import ServerState
from strategies.protocol import wire
from strategies.protocol.messages import ClientInfo
from strategies.protocol.wire import Records


class FrozenTensors:
    """A client builds them itself, or is sent them once and stores them.

    One that the model changes without a gradient, such as a moving average, is noted in
    `Progress.thawed` once a client has uploaded it, and then travels like the others.
    """

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._names: tuple[str, ...] = ()
        self._digests: dict[int, str] = {}
        self._lacking: set[str] = set()

    def admit(self, info: ClientInfo) -> None:
        self._names = info.frozen
        if info.frozen_digest == self._digest() and not self._state.progress.thawed:
            self._lacking.discard(info.client)
        elif info.frozen:
            self._lacking.add(info.client)

    def acknowledge(self, client: str) -> None:
        """Note that `client` has answered a message with the model."""
        self._lacking.discard(client)

    def for_client(self, client: str, broadcast: Records) -> tuple[Records, str]:
        """Return what `client` is sent, and the digest of what is left out."""
        if not self._names or not broadcast or client in self._lacking:
            return broadcast, ""
        left_out = self._left_out()
        sent = {
            name: array for name, array in broadcast[wire.MODEL].items() if name not in left_out
        }
        return broadcast | {wire.MODEL: ArrayRecord(sent)}, self._digest()

    def _left_out(self) -> set[str]:
        return set(self._names).difference(self._state.progress.thawed)

    def _digest(self) -> str:
        thawed = len(self._state.progress.thawed)
        if thawed not in self._digests:
            self._digests[thawed] = wire.digest(self._state.model, self._left_out())
        return self._digests[thawed]
