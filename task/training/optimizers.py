"""Local optimisers: how a client takes one step. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from task.training.gradients import Gradient, Outer, Rows
from task.training.plan import Plan

if TYPE_CHECKING:
    import torch


class LocalOptimizer(ABC):
    """Changes `parameters` in place. One is made for each call of `Learner.fit`.

    `anchor` is the x of the plan's proximal term. It is empty if the plan has none.
    """

    def __init__(
        self, parameters: dict[str, torch.Tensor], plan: Plan, anchor: dict[str, torch.Tensor]
    ) -> None:
        self.parameters, self.plan, self.anchor = parameters, plan, anchor
        self.state: dict[str, torch.Tensor] = {}

    @abstractmethod
    def step(self, gradients: Mapping[str, Gradient], rates: Mapping[str, float]) -> None:
        """Take one step. A gradient's `to_dense()` is a tensor, and `rates` override `plan.lr`."""


class Sgd(LocalOptimizer):
    """SGD with weight decay λ, momentum β and FedProx's term μ (Li et al., MLSys 2020).

    g = gradient + λ y + μ (y - x);  v = β v + g;  y = y - η v
    """

    # torch.optim has no proximal term, and takes seconds to import.
    def step(self, gradients: Mapping[str, Gradient], rates: Mapping[str, float]) -> None:
        plan = self.plan
        is_plain = not (plan.prox_mu or plan.momentum)
        dense_by_rate = defaultdict(list)
        for name, gradient in gradients.items():
            rate = rates.get(name, plan.lr)
            if is_plain and isinstance(gradient, Outer):
                gradient.add_to(self.parameters[name], -rate, 1 - rate * plan.weight_decay)
            elif is_plain and not plan.weight_decay and isinstance(gradient, Rows):
                gradient.add_to(self.parameters[name], -rate)
            else:
                dense_by_rate[rate].append(name)
        for rate, names in dense_by_rate.items():
            self._dense_step(names, [gradients[name].to_dense() for name in names], rate)

    def _dense_step(self, names: list[str], g: Sequence[torch.Tensor], rate: float) -> None:
        """On a GPU, each of these operations is one launch for all the tensors."""
        import torch

        plan = self.plan
        y = [self.parameters[name] for name in names]
        if plan.weight_decay:
            g = torch._foreach_add(list(g), y, alpha=plan.weight_decay)
        if plan.prox_mu:
            distances = torch._foreach_sub(y, [self.anchor[name] for name in names])
            g = torch._foreach_add(list(g), distances, alpha=plan.prox_mu)
        if plan.momentum:
            self.state = self.state or {n: torch.zeros_like(p) for n, p in self.parameters.items()}
            v = [self.state[name] for name in names]
            torch._foreach_mul_(v, plan.momentum)
            torch._foreach_add_(v, list(g))
            g = v
        torch._foreach_add_(y, list(g), alpha=-rate)


class Adam(LocalOptimizer):
    """Adam (Kingma and Ba, ICLR 2015), with torch's defaults. Its moments restart every round.

    g = gradient + λ y + μ (y - x);  m = β₁ m + (1 - β₁) g;  v = β₂ v + (1 - β₂) g²
    y = y - η m̂ / (√v̂ + ε), with m̂ = m / (1 - β₁ᵗ) and v̂ = v / (1 - β₂ᵗ)
    """

    decouples_decay = False

    def step(self, gradients: Mapping[str, Gradient], rates: Mapping[str, float]) -> None:
        import torch
        from torch.optim.adam import adam  # The class `torch.optim.Adam` imports the compiler.

        plan, by_rate = self.plan, defaultdict(list)
        for name in gradients:
            by_rate[rates.get(name, plan.lr)].append(name)
            if f"t/{name}" not in self.state:
                self.state[f"t/{name}"] = torch.zeros((), device="cpu")
                for moment in "mv":
                    self.state[f"{moment}/{name}"] = torch.zeros_like(self.parameters[name])
        for rate, names in by_rate.items():
            y = [self.parameters[name] for name in names]
            g = [gradients[name].to_dense() for name in names]
            if plan.prox_mu:
                distances = torch._foreach_sub(y, [self.anchor[name] for name in names])
                g = list(torch._foreach_add(g, distances, alpha=plan.prox_mu))
            m, v, t = ([self.state[f"{key}/{name}"] for name in names] for key in "mvt")
            adam(
                params=y,
                grads=g,
                exp_avgs=m,
                exp_avg_sqs=v,
                max_exp_avg_sqs=[],
                state_steps=t,
                foreach=True,
                decoupled_weight_decay=self.decouples_decay,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=plan.weight_decay,
                eps=1e-8,
                maximize=False,
            )


class AdamW(Adam):
    """Adam whose weight decay is y = (1 - η λ) y, apart from g (Loshchilov and Hutter, 2019)."""

    decouples_decay = True


OPTIMIZERS: dict[str, type[LocalOptimizer]] = {"sgd": Sgd, "adam": Adam, "adamw": AdamW}
