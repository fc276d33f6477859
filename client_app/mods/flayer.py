"""FLAYER's mod, and the helpers for the two of its steps that happen inside a handler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable

from client_app.mods.mod import ModClient
from strategies.algorithms.flayer import (
    HEAD_SLOWDOWN,
    MIXING_WEIGHT,
    FlayerRule,
    mixed_head,
    parameter_rates,
)
from strategies.parts.client_rules import Update
from strategies.parts.features import Feature
from strategies.protocol.messages import Details
from strategies.protocol.sparse import dense
from strategies.protocol.stock import required
from task.common import RefusalError, Tensors
from task.training.layout import Layout

if TYPE_CHECKING:
    import torch

_BUFFER = ".buffer/"
_CLIENT: ContextVar[FlayerClient] = ContextVar("flayer_client")


class FlayerClient(ModClient):
    """Does FLAYER's steps 1 and 4 around a handler, whose helpers find it while that runs.

    Attributes:
        fitted_head: The head after step 2, once `fit_head` has run.
        rates: Each block's rate, once `set_layer_rates` has run.
    """

    name, rule_type = "flayer_mod", FlayerRule
    fitted_head: Tensors | None = None
    rates: list[float] | None = None

    @classmethod
    def of(cls, model: torch.nn.Module) -> FlayerClient:
        """Return the client whose handler is running, and show it the model's true layout."""
        client = _CLIENT.get(None)
        if client is None:
            raise RefusalError(
                "fit_head and set_layer_rates work only in a handler of "
                "ClientApp(mods=[novalayer.mods.flayer_mod]), under novalayer.FLAYER()"
            )
        layout = Layout.of(model)
        if {*layout.positions, *layout.buffers} != client.model.keys():
            raise RefusalError(
                "the model's tensors have other names than the server's: start FLAYER with "
                "ArrayRecord(model.state_dict())"
            )
        client.layout = layout
        return client

    def call_handler(self) -> Message:
        as_the_server_sees_it = self._averaged()
        token = _CLIENT.set(self)
        try:
            reply = super().call_handler()
        finally:
            _CLIENT.reset(token)
        if self.algorithm.encodes(Feature.CHANGES) and self._averaged() != as_the_server_sees_it:
            raise RefusalError(
                "the names of the model's tensors do not show its head and its buffers: use "
                "FLAYER, or a ClientApp from novalayer.build_client_app"
            )
        return reply

    def starting_model(self) -> Tensors:
        state = self.state
        head = {name: tensor for name, tensor in state.items() if not name.startswith(".")}
        buffers = {n.removeprefix(_BUFFER): t for n, t in state.items() if n.startswith(_BUFFER)}
        return self.model | buffers | mixed_head(head, self.model, self._mixing_weight)

    def complete(self, update: Update, metrics: dict[str, Any]) -> Update:
        settings, y = self.settings, {name: dense(t) for name, t in update.tensors.items()}
        if settings.flayer_head_epochs and self.fitted_head is None:
            raise RefusalError(
                "its handler does not fit the head: call novalayer.mods.fit_head before training, "
                "or give the strategy flayer_head_epochs=0"
            )
        if settings.flayer_rates == "per-block" and self.rates is None:
            raise RefusalError(
                "its handler does not set the rates: call novalayer.mods.set_layer_rates on each "
                'epoch\'s first batch, or give the strategy flayer_rates="uniform"'
            )
        name = settings.flayer_mixing
        accuracy = 0.0 if name == "none" else required(metrics, name, "the share of right answers")
        if not 0 <= accuracy <= 1:
            raise RefusalError(f"its {name} must lie between 0 and 1, but is {accuracy:g}")
        state = {name: y[name] for name in self.rule().only_averaged}
        state |= {_BUFFER + name: y[name] for name in self.layout.buffers}
        state[MIXING_WEIGHT] = np.array(float(accuracy))
        details: Details = {"mixing_weight": self._mixing_weight, "block_rates": self.rates or []}
        start = self.starting_model() | (self.fitted_head or {})
        return replace(update, state=state, details=details, start=start)

    @property
    def _mixing_weight(self) -> float:
        return float(self.state.get(MIXING_WEIGHT, 0.0))

    def _averaged(self) -> tuple[set[str], set[str]]:
        return set(self.rule().only_averaged), set(self.layout.buffers)


def flayer_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Give the handlers the client's personal model, keep its head, and mask its upload.

    The train handler calls `fit_head`, and then trains with `set_layer_rates`. It returns its
    arrays with the metrics `num-examples` and `train-accuracy`, the share of right answers in its
    last epoch. That weights its own head in the next mix. With `flayer_mixing="test-accuracy"`, it
    reports `test-accuracy` instead. An evaluate handler has the whole personal model once it has
    called `fit_head` too. Under any other strategy the mod does nothing.

    >>> from flwr.clientapp import ClientApp
    >>> app = ClientApp(mods=[flayer_mod])
    """
    return FlayerClient.handle(message, context, call_next)


def fit_head(
    model: torch.nn.Module, batches: Iterable[Any], loss: Callable[..., torch.Tensor], lr: float
) -> None:
    """Run FLAYER's head epochs: SGD on the head at `lr` / 5, with the base frozen in eval mode.

    BatchNorm runs in training mode, unless you have frozen its parameters and put it in eval mode.

    Args:
        model: The model, with the message's arrays loaded.
        batches: The training batches, such as a `DataLoader`.
        loss: For batches of inputs and targets, it is called as `loss(model(inputs), targets)`.
            For any other batch, such as a dictionary, it is called as `loss(batch)`.
        lr: The learning rate η of the training that follows.
    """
    import torch

    from task.training.device_model import has_statistics

    norms = [
        norm
        for norm in filter(has_statistics, model.modules())
        if norm.training or any(parameter.requires_grad for parameter in norm.parameters())
    ]
    client = FlayerClient.of(model)
    head, epochs = client.rule().only_averaged, client.settings.flayer_head_epochs
    trained = [p for name, p in model.named_parameters() if name in head and p.requires_grad]
    with ExitStack() as restoring, torch.enable_grad():
        for module in model.modules():
            restoring.callback(setattr, module, "training", module.training)
        for name, parameter in model.named_parameters():
            restoring.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(parameter.requires_grad and name in head)
        model.eval()
        for module in (*norms, *(model.get_submodule(name.rpartition(".")[0]) for name in head)):
            module.training = True
        for batch in (batch for _ in range(epochs if trained else 0) for batch in batches):
            if isinstance(batch, list | tuple):
                *inputs, targets = (part.to(trained[0].device) for part in batch)
                value = loss(model(*inputs), targets)
            else:
                value = loss(batch)
            gradients = torch.autograd.grad(value, trained, materialize_grads=True)
            for parameter, gradient in zip(trained, gradients, strict=True):
                y = parameter.detach()
                y.add_(gradient + client.settings.weight_decay * y, alpha=-lr / HEAD_SLOWDOWN)
    weights = model.state_dict()
    client.fitted_head = {name: weights[name].cpu().numpy().copy() for name in head}


def set_layer_rates(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Give each of the model's blocks FLAYER's learning rate, from the present gradients.

    Call it on each epoch's first batch, between `backward()` and `step()`. It puts each parameter
    into a group of its own. η is the rate that the optimiser had at the first call.
    """
    from task.training.loop import gradient_norms

    client = FlayerClient.of(model)
    settings, named = client.settings, dict(model.named_parameters())
    if settings.flayer_rates != "per-block":
        return
    norms = gradient_norms({name: p.grad for name, p in named.items() if p.grad is not None})
    if not norms:
        raise RefusalError("set_layer_rates found no gradients: call it after backward()")
    blocks = list(client.layout.blocks(settings.flayer_blocks).values())
    factors = {id(named[n]): f for n, f in parameter_rates(blocks, norms, 1.0, settings).items()}
    groups: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        lr = group.get("flayer_lr", group["lr"])
        for parameter in group["params"]:
            rate = lr * factors.get(id(parameter), 1.0)
            groups.append(group | {"params": [parameter], "lr": rate, "flayer_lr": lr})
    optimizer.param_groups[:] = groups
    client.rates = [groups[0]["flayer_lr"] * factors[id(named[block[0]])] for block in blocks]
