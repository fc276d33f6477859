"""Learns how far each entry of some tensors moves from a client's own to the global model's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from numpy.random import Generator

from task.common import Tensor, Tensors

if TYPE_CHECKING:
    from task.training.learner import Learner


def learn_blend(
    learner: Learner,
    own: Tensors,
    blend: Tensors,
    batches: Sequence[Tensor],
    rate: float,
    is_done: Callable[[list[float]], bool],
    rng: Generator,
) -> tuple[Tensors, int]:
    """Set the tensors named in `own` to T = L + W (G - L), and return W and the passes taken.

    G is what the learner holds, L is `own`, and W starts as `blend`. Each of the `batches` of rows
    sets W = clip(W - rate (∂loss/∂T) (G - L), 0, 1). `is_done` gets each pass's last loss so far.
    """
    import torch

    from task.training.streams import batch_of

    t = {name: learner.model.get_parameter(name).detach() for name in own}
    local, w = ({name: learner.on_device(of[name]) for name in own} for of in (own, blend))
    gap = {name: t[name] - local[name] for name in own}
    for name in own:
        torch.addcmul(local[name], w[name], gap[name], out=t[name])
    losses: list[float] = []
    with learner.frozen_base(own, rng) as head:
        while len(batches[0]) and not (losses and is_done(losses)):
            for rows in batches:
                _, loss, gradients = head.step(*batch_of(head.samples, rows))
                for name, gradient in gradients.items():
                    w[name].addcmul_(gradient.to_dense(), gap[name], value=-rate).clamp_(0, 1)
                    torch.addcmul(local[name], w[name], gap[name], out=t[name])
            losses.append(float(loss.detach()))
    return {name: weights.cpu().numpy() for name, weights in w.items()}, len(losses)
