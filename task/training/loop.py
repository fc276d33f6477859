"""The local training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from task.task import Task
from task.training.gradients import Derivatives, Gradient, Outer, Rows
from task.training.plan import Fit, Plan, RatePolicy
from task.training.running_metrics import Tally

# Small batches are gathered several at a time, because each call into torch has a fixed cost.
_GATHERED_BYTES = 1 << 18


class Sgd:
    """g = gradient + decay·y + μ(y - x);  v = βv + g;  y = y - ηv.

    Not torch.optim: that has no proximal term, and takes seconds to import in a process that
    lives for one message.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        plan: Plan,
        anchor: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """`anchor` is x, which is otherwise where the parameters start."""
        self._parameters = {name: parameter.detach() for name, parameter in parameters.items()}
        self._plan = plan
        self._anchor = anchor or {n: p.clone() for n, p in self._parameters.items() if plan.prox_mu}
        self._velocity = {n: torch.zeros_like(p) for n, p in parameters.items() if plan.momentum}

    def step(self, gradients: Mapping[str, Gradient], rates: Mapping[str, float]) -> None:
        plan, dense_by_rate = self._plan, defaultdict(list)
        is_plain = not (plan.prox_mu or plan.momentum)
        for name, gradient in gradients.items():
            parameter, rate = self._parameters[name], rates.get(name, plan.lr)
            if is_plain and isinstance(gradient, Outer):
                kept = 1 - rate * plan.weight_decay
                parameter.addmm_(gradient.left, gradient.right, beta=kept, alpha=-rate)
            elif is_plain and not plan.weight_decay and isinstance(gradient, Rows):
                gradient.add_to(parameter, -rate)
            else:
                dense_by_rate[rate].append(name)
        for rate, names in dense_by_rate.items():
            self._dense_step(names, [gradients[name].to_dense() for name in names], rate)

    def _dense_step(
        self, names: list[str], directions: Sequence[torch.Tensor], rate: float
    ) -> None:
        """On a GPU, each of these operations is one launch for all the tensors."""
        plan, parameters = self._plan, [self._parameters[name] for name in names]
        if plan.weight_decay:
            directions = torch._foreach_add(list(directions), parameters, alpha=plan.weight_decay)
        if plan.prox_mu:
            distances = torch._foreach_sub(parameters, [self._anchor[name] for name in names])
            directions = torch._foreach_add(list(directions), distances, alpha=plan.prox_mu)
        if plan.momentum:
            velocities = [self._velocity[name] for name in names]
            torch._foreach_mul_(velocities, plan.momentum)
            torch._foreach_add_(velocities, list(directions))
            directions = velocities
        torch._foreach_add_(parameters, list(directions), alpha=-rate)


def _norms(gradients: Mapping[str, Gradient]) -> dict[str, float]:
    norms = [gradient.to_dense().norm() for gradient in gradients.values()]
    return dict(zip(gradients, torch.stack(norms).tolist() if norms else [], strict=True))


def train(
    differentiate: Callable[..., Derivatives],
    parameters: Mapping[str, torch.Tensor],
    inputs: Sequence[torch.Tensor],
    targets: torch.Tensor,
    *,
    task: Task,
    plan: Plan,
    rng: np.random.Generator,
    rate_policy: RatePolicy | None = None,
    anchor: Mapping[str, torch.Tensor] | None = None,
) -> Fit:
    """Train `parameters`, with `differentiate(targets, *inputs)` on each batch."""
    limit = plan.total_steps(len(targets))
    if limit == 0:
        return Fit(steps=0, loss=0.0, accuracy=None)
    deadline = time.monotonic() + (math.inf if plan.seconds is None else plan.seconds)
    sgd, tally = Sgd(parameters, plan, anchor), Tally(task.score, targets.device)
    rates: Mapping[str, float] = {}

    for starts_epoch, batch in _batches([targets, *inputs], plan, rng):
        outputs, loss, gradients = differentiate(*batch)
        if starts_epoch:
            tally.start_epoch()
            rates = rate_policy(_norms(gradients)) if rate_policy else rates
        tally.add(outputs, batch[0], loss)
        sgd.step(gradients, rates)
        if tally.steps == limit or time.monotonic() >= deadline:
            break
    return tally.fit()


def _batches(
    tensors: Sequence[torch.Tensor], plan: Plan, rng: np.random.Generator
) -> Iterator[tuple[bool, list[torch.Tensor]]]:
    """Yield batches without end, each with whether it is an epoch's first."""
    samples = len(tensors[0])
    bounds = plan.batch_bounds(samples)
    batch_bytes = sum(tensor.nbytes for tensor in tensors) // samples * plan.batch_size
    at_once = min(max(_GATHERED_BYTES // max(batch_bytes, 1), 1), plan.steps or len(bounds))
    for epoch_order in plan.orders(samples, rng):
        order = torch.from_numpy(epoch_order).to(tensors[0].device)
        for first in range(0, len(bounds), at_once):
            group = bounds[first : first + at_once]
            rows, sizes = order[group[0][0] : group[-1][1]], [end - start for start, end in group]
            parts = (tensor.index_select(0, rows).split(sizes) for tensor in tensors)
            for number, batch in enumerate(zip(*parts, strict=True), first):
                # Detached, so that a model may change its inputs in place.
                yield number == 0, [tensor.detach() for tensor in batch]
