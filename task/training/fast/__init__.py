"""Optimised paths for training and scoring, which give plain PyTorch's results up to rounding.

The learner knows them only as a `FastPath`, which it asks for a faster way to do some work. The
answer may always be `None`, and `fast-paths = off` makes it so. `paths` chooses among these:

- **A frozen base runs once** for all of a head's epochs, and once for two models that share it
  (`paths.CachedFeatures`). This takes any model that `torch.fx` can trace, on any device.
- **A large linear layer's gradient** is added to its weights without being stored (`factored`).
  On images under 16 pixels, the model needs a large convolution, or only torch's own layers.
- **A large convolution of small maps** is one matrix product for each kernel position
  (`small_maps`). A ResNet, or a model of only torch's layers, gets this under an algorithm's hooks
  and while its head is fitted too.
- **A perceptron skips autograd and its own `forward`**, whoever wrote its class (`perceptron`). For
  a large one on small batches, plain SGD is one compiled loop for each epoch.
- **A convolution, its ReLU and a 2x2 max-pool** run as one loop (`fusion`), on images of 16 pixels
  or more.
- **The built-in models skip autograd.** Loops compiled by Numba run fastText, and the CNN on images
  of 16 pixels or more (`kernels`). For smaller steps, `manual_backward` calls torch's own kernels.

All but the first need a CPU, the default loss, and a model without hooks; `recognition` has the
tests. DP-SGD has one path of its own, in `layerwise_clipping`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import nn

from task.config.plan import Fit
from task.training.batches import Augment, DeviceSamples
from task.training.loop import Autograd, Forward, GradientFunction
from task.training.optimizers import LocalOptimizer


@dataclass(frozen=True)
class SplitModel:
    """A model cut in front of its head, so that `tail(*base(x))` is `model(x)`."""

    base: Callable[[torch.Tensor], tuple[torch.Tensor, ...]]
    """Maps inputs to features. It does not depend on the head's parameters."""
    tail: Forward
    fit: Callable[..., bool] | None = None
    """Trains the head faster than the usual loop, or returns False if it cannot. It is given the
    optimiser, the objective, the targets and features, and a generator."""
    is_pure: bool = False
    """Whether the outputs depend on nothing but the inputs and the weights."""

    @torch.no_grad()
    def features(self, inputs: torch.Tensor, batch_size: int) -> list[torch.Tensor]:
        """Run the base on all the `inputs`, in batches."""
        batches = [self.base(batch.clone()) for batch in inputs.split(batch_size)]
        return [torch.cat(parts) for parts in zip(*batches, strict=True)]


class FastPath:
    """Offers faster ways to train and score. `None` means that plain PyTorch must do the work."""

    def differentiate(
        self, model: nn.Module, plain: Autograd, augment: Augment, x: torch.Tensor, y: torch.Tensor
    ) -> GradientFunction | None:
        """Return a replacement for `plain`, for batches of the inputs `x` and the targets `y`."""
        return None

    def forward(self, model: nn.Module, plain: Forward) -> Forward | None:
        """Return a quicker forward pass, which hides nothing from hooks or from autograd."""
        return None

    def fit(
        self,
        step: GradientFunction,
        optimizer: LocalOptimizer,
        samples: DeviceSamples,
        rng: Generator,
    ) -> Fit | None:
        """Run the whole training loop, given a `step` from `differentiate`. It scores by top-1."""
        return None

    def with_tail(
        self, model: nn.Module, tail: Autograd, augment: Augment, x: torch.Tensor
    ) -> GradientFunction | None:
        """Return a gradient function in which `tail` replaces the last layer and the loss."""
        return None

    def split(
        self, model: nn.Module, head: Collection[str], inputs: torch.Tensor
    ) -> SplitModel | None:
        """Split a model that is in eval mode, in front of the parameters in `head`."""
        return None
