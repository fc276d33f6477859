"""The questions that training and scoring ask of a tuned path."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import nn

from task.training.autograd import Autograd, Forward
from task.training.gradients import Differentiate

Augment = Callable[[torch.Tensor], torch.Tensor] | None


@dataclass(frozen=True)
class Split:
    """`tail(*base(x))` is `model(x)`, and `base` does not depend on the head."""

    base: Callable[[torch.Tensor], tuple[torch.Tensor, ...]]
    tail: Forward
    fit: Callable[..., bool] | None = None
    """Given the optimiser, the objective, the targets and features, and a generator, this trains
    the head itself, or answers False."""
    is_pure: bool = False
    """Whether the outputs depend on nothing but the inputs and the weights."""

    @torch.no_grad()
    def features(self, inputs: torch.Tensor, batch_size: int) -> list[torch.Tensor]:
        batches = [self.base(batch.clone()) for batch in inputs.split(batch_size)]
        return [torch.cat(parts) for parts in zip(*batches, strict=True)]


class FastPath:
    """Each method answers `None` if this path cannot do the work, and plain PyTorch must."""

    def differentiate(
        self, model: nn.Module, plain: Autograd, augment: Augment, x: torch.Tensor, y: torch.Tensor
    ) -> Differentiate | None:
        """Return a stand-in for `plain`, for batches of the inputs `x` and the targets `y`."""
        return None

    def with_tail(
        self, model: nn.Module, tail: Autograd, augment: Augment, x: torch.Tensor
    ) -> Differentiate | None:
        """Return a step in which `tail` takes the place of the last layer and the loss."""
        return None

    def split(self, model: nn.Module, head: Collection[str], inputs: torch.Tensor) -> Split | None:
        """Split a model that is in eval mode, in front of the parameters in `head`."""
        return None
