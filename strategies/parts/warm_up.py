"""An exchange before the first round, in which all the clients agree on a mean."""

from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from strategies.parts.client_rules import ClientRule, SettingsT
from strategies.parts.exchanges import ClientSide, Exchange, ServerSide
from strategies.parts.server_steps import Auxiliary
from strategies.protocol.wire import Records, Reply
from task.common import Tensor, Tensors

CONSENSUS, _IS_KNOWN = "consensus", "is-known"


class WarmingUp(ClientRule[SettingsT]):
    @abstractmethod
    def warm_up(self) -> tuple[Tensor, int]:
        """Return this client's figure for the consensus, and how many samples it rests on."""


class Consensus(Auxiliary):
    """The figure that `WarmUp` finds, which is then fixed for good."""

    @abstractmethod
    def zeros(self, parameters: Tensors) -> Tensor:
        """Return zeros in the figure's shape and dtype."""

    def initial(self, parameters: Tensors) -> Tensors:
        return {CONSENSUS: self.zeros(parameters), _IS_KNOWN: np.zeros((), np.uint8)}

    def expected(self, current: Tensors) -> Tensors:
        return {}


class WarmUp(Exchange):
    """Asks every client, selected or not, and takes the n_i-weighted mean of their figures.

    A round in which nobody answers is skipped, and the next one asks again.
    """

    name = "warm-up"

    def occurs(self, auxiliary: Tensors) -> bool:
        return not auxiliary[_IS_KNOWN]

    def recipients(self, server: ServerSide) -> Iterable[str]:
        return server.everyone()

    def answer(self, client: ClientSide) -> tuple[None, Records]:
        assert isinstance(client.rule, WarmingUp)
        figure, samples = client.rule.warm_up()
        return None, client.release_figures({CONSENSUS: figure}, samples)

    def receive(self, server: ServerSide, client: str, reply: Reply) -> None:
        server.take_figures(client, reply, {CONSENSUS: server.auxiliary[CONSENSUS]})

    def finish(self, server: ServerSide) -> None:
        mean = server.mean_of_figures({CONSENSUS: server.auxiliary[CONSENSUS]})
        if mean:
            server.auxiliary = mean | {_IS_KNOWN: np.ones((), np.uint8)}
