"""The global model as it goes out to the clients in one exchange."""

from collections.abc import Collection

from flwr.app import ArrayRecord

from strategies.engine.state import ClientRecord
from strategies.protocol.wire import in_half_if_it_fits, pack_model, unpack_model


class Broadcast:
    def __init__(
        self, model: ArrayRecord, private: Collection[str], halved: Collection[str]
    ) -> None:
        rounded = {n: in_half_if_it_fits(t) for n, t in unpack_model(model).items() if n in halved}
        self._whole = ArrayRecord({**model, **pack_model(rounded)})
        self._shared = ArrayRecord({n: a for n, a in self._whole.items() if n not in private})

    @property
    def size(self) -> int:
        return sum(len(array.data) for array in self._shared.values())

    def to(self, client: ClientRecord) -> ArrayRecord:
        """Only a client without any state needs starting values for its private tensors."""
        return self._shared if client.version else self._whole
