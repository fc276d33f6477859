"""The local training loop."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from task.definition import Task
from task.plan import Fit, Plan, RatePolicy


class Sgd:
    """g = gradient + decay·y + μ(y - x);  v = βv + g;  y = y - ηv.

    Not torch.optim: that has no proximal term, and takes seconds to import in a process that
    lives for one message.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], plan: Plan) -> None:
        self._parameters = dict(parameters)
        self._plan = plan
        self._start = {n: p.detach().clone() for n, p in parameters.items() if plan.prox_mu}
        self._velocity = {n: torch.zeros_like(p) for n, p in parameters.items() if plan.momentum}

    def gradients(self, loss: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the gradient of each parameter that `loss` depends on."""
        if not loss.requires_grad:
            return {}
        found = torch.autograd.grad(loss, list(self._parameters.values()), allow_unused=True)
        return {n: g for n, g in zip(self._parameters, found, strict=True) if g is not None}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, torch.Tensor], rates: Mapping[str, float]) -> None:
        plan = self._plan
        for name, gradient in gradients.items():
            parameter, direction = self._parameters[name], gradient
            if plan.weight_decay:
                direction = direction.to_dense().add(parameter, alpha=plan.weight_decay)
            if plan.prox_mu:
                distance = parameter - self._start[name]
                direction = direction.to_dense().add(distance, alpha=plan.prox_mu)
            if plan.momentum:
                direction = self._velocity[name].mul_(plan.momentum).add_(direction)
            parameter.add_(direction, alpha=-rates.get(name, plan.lr))


def train(
    forward: Callable[..., torch.Tensor],
    parameters: Mapping[str, torch.Tensor],
    inputs: Sequence[torch.Tensor],
    targets: torch.Tensor,
    *,
    task: Task,
    plan: Plan,
    rng: np.random.Generator,
    rate_policy: RatePolicy | None = None,
) -> Fit:
    """Train `parameters` so that `forward(*inputs)` fits `targets`."""
    bounds, limit = plan.batch_bounds(len(targets)), plan.total_steps(len(targets))
    if limit == 0:
        return Fit(steps=0, loss=0.0, accuracy=None)
    deadline = time.monotonic() + (math.inf if plan.seconds is None else plan.seconds)
    sgd, orders = Sgd(parameters, plan), plan.orders(len(targets), rng)
    rates: Mapping[str, float] = {}
    # The sums stay on the device, so that no step waits for the host.
    loss_sum = torch.zeros((), device=targets.device)
    hits = torch.zeros((), device=targets.device)
    steps = seen = seen_in_epoch = 0

    for start, end in itertools.cycle(bounds):
        if start == 0:
            order = torch.from_numpy(next(orders)).to(targets.device)
            hits.zero_()
            seen_in_epoch = 0
        rows = order[start:end]
        wanted = targets.index_select(0, rows)
        outputs = forward(*(tensor.index_select(0, rows) for tensor in inputs))
        loss = task.loss(outputs, wanted)
        gradients = sgd.gradients(loss)
        if start == 0 and rate_policy is not None:
            rates = rate_policy({n: float(g.to_dense().norm()) for n, g in gradients.items()})
        with torch.no_grad():
            loss_sum.add_(loss, alpha=end - start)
            if task.score is not None:
                hits.add_(task.score(outputs, wanted).sum())
        sgd.step(gradients, rates)
        steps, seen, seen_in_epoch = steps + 1, seen + end - start, seen_in_epoch + end - start
        if steps == limit or time.monotonic() >= deadline:
            break

    accuracy = None if task.score is None else float(hits) / seen_in_epoch
    return Fit(steps=steps, loss=float(loss_sum) / seen, accuracy=accuracy)
