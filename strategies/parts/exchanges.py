"""Exchanges: a round is a list of them, each one request to some clients and their replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Protocol

from strategies.parts.client_rules import ClientRule
from strategies.parts.part import Feature, Part
from strategies.protocol.messages import TRAIN, UPLOAD, TrainingReport
from strategies.protocol.wire import Records, Reply
from task.common import Tensors


class ClientSide(Protocol):
    """What an exchange can ask of a client."""

    @property
    def rule(self) -> ClientRule[Any]: ...
    def train(self) -> tuple[TrainingReport, Records]: ...
    def hold(self, update: Records) -> None: ...
    def release(self) -> Records: ...
    def release_figures(self, figures: Tensors, samples: int) -> Records:
        """Pack auxiliary tensors that rest on so many `samples`, if the node lets them leave."""


class ServerSide(Protocol):
    """What an exchange can ask of the round. `take_*` raise if the reply is to be dropped."""

    auxiliary: Tensors

    def remaining(self) -> list[str]: ...
    def everyone(self) -> list[str]: ...
    def take_report(self, client: str, reply: Reply) -> None: ...
    def take_update(self, client: str, reply: Reply) -> None: ...
    def take_figures(self, client: str, reply: Reply, like: Tensors) -> None: ...
    def mean_of_figures(self, like: Tensors) -> Tensors | None:
        """Return the n_i-weighted mean of what `take_figures` took, if there is one."""


class Exchange(Part, ABC):
    name: ClassVar[str]
    """The reply's name, in the reasons for a drop and in `TrainingSettings.drop_rates`."""
    message_type: ClassVar[str] = TRAIN
    sends_model: ClassVar[bool] = True
    duration: ClassVar[float] = 1
    """Its part of the round's time, relative to the other exchanges'."""

    def occurs(self, auxiliary: Tensors) -> bool:
        """Tell whether a round that starts with these tensors at the server has this exchange."""
        return True

    def recipients(self, server: ServerSide) -> Iterable[str]:
        """Return who is asked, in the order in which the replies are taken."""
        return server.remaining()

    @abstractmethod
    def answer(self, client: ClientSide) -> tuple[TrainingReport | None, Records]:
        """Do the client's part, and return its report and the tensors that it sends."""

    @abstractmethod
    def receive(self, server: ServerSide, client: str, reply: Reply) -> None:
        """Take one reply, or raise `BadMessageError` to drop its client."""

    def finish(self, server: ServerSide) -> None:
        """Called after the last reply."""


class Train(Exchange):
    """Sends the global model. The client trains, and replies with its report and its update."""

    name = "upload"
    provides = (Feature.UPLOAD,)

    def answer(self, client: ClientSide) -> tuple[TrainingReport, Records]:
        return client.train()

    def receive(self, server: ServerSide, client: str, reply: Reply) -> None:
        server.take_report(client, reply)
        server.take_update(client, reply)


class TrainAndHold(Exchange):
    """As `Train`, but the client sends only its report, with FedNova's a_i, and holds the rest."""

    name = "upload"
    duration = 2
    provides = (Feature.HELD_UPDATE,)

    def answer(self, client: ClientSide) -> tuple[TrainingReport, Records]:
        report, update = client.train()
        client.hold(update)
        return report, {}

    def receive(self, server: ServerSide, client: str, reply: Reply) -> None:
        server.take_report(client, reply)


class SecondUpload(Exchange):
    """Fetches the held update from each client whose report was accepted."""

    name = "second upload"
    message_type = UPLOAD
    sends_model = False
    needs = (Feature.HELD_UPDATE,)
    provides = (Feature.UPLOAD,)

    def answer(self, client: ClientSide) -> tuple[None, Records]:
        return None, client.release()

    def receive(self, server: ServerSide, client: str, reply: Reply) -> None:
        server.take_update(client, reply)
