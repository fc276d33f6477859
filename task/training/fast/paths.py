"""Decides which tuned path can run a model. Numba is imported only once one needs it."""

from collections.abc import Collection
from typing import cast

import torch
from numpy.random import Generator
from torch import nn

from task.models.builtin import Cnn
from task.objectives import Measure
from task.objectives.classes import cross_entropy
from task.training.augment import crop_and_flip
from task.training.autograd import Autograd
from task.training.fast.factored import SMALLEST_FACTORED, FactoredAutograd, is_torchs
from task.training.fast.features import CachedFeatures
from task.training.fast.interface import Augment, FastPath, Split
from task.training.gradients import Differentiate
from task.training.optimizers import LocalOptimizer, Sgd

_SMALLEST_SIDE = 16
"""Smaller images gain little, and keep plain PyTorch's rounding."""


def choose_paths(*, enabled: bool, mixed: bool) -> FastPath:
    if not enabled:
        return FastPath()
    return CachedFeatures() if mixed else CpuPaths()


class CpuPaths(CachedFeatures):
    """Compiled loops for the built-in CNN and fastText, and factored gradients for the rest."""

    def differentiate(
        self, model: nn.Module, plain: Autograd, augment: Augment, x: torch.Tensor, y: torch.Tensor
    ) -> Differentiate | None:
        if plain.loss is not cross_entropy or not _is_unhooked(model):
            return None
        is_known, parameters = is_transparent(model), list(model.parameters())
        if is_known and _are_labels(y) and all(p.requires_grad for p in parameters):
            if augment is None and _is_fasttext(model, x):
                from task.training.fast.fasttext import FastTextKernels

                return FastTextKernels(model)
            if augment in (None, crop_and_flip) and _is_cnn(model, x):
                from task.training.fast.cnn.network import CnnKernels

                cnn = CnnKernels(model)
                return (lambda labels, images: cnn(labels, augment(images))) if augment else cnn
        is_image = x.dim() == 4 and min(x.shape[2:]) >= _SMALLEST_SIDE
        has_maps = is_image and any(p.dim() == 4 for p in parameters)
        is_large = any(p.dim() == 2 and p.numel() >= SMALLEST_FACTORED for p in parameters)
        if has_maps or (is_large and (is_known or is_image or x.dim() != 4)):
            return FactoredAutograd(model, plain, has_maps=has_maps)
        return None

    def split(self, model: nn.Module, head: Collection[str], inputs: torch.Tensor) -> Split | None:
        is_last_layer = all(name.startswith("fc.") for name in head)
        if is_last_layer and _is_cnn(model, inputs) and is_transparent(model):
            from task.training.fast.cnn.network import CnnKernels

            return Split(CnnKernels(model).features, model.get_submodule("fc"), _fit_cnns_head)
        return super().split(model, head, inputs)


def is_transparent(model: nn.Module) -> bool:
    """Tell whether a model is on the CPU and runs only known code, so that nothing is skipped."""
    is_known = all(type(module) is Cnn or is_torchs(module) for module in model.modules())
    return is_known and _is_unhooked(model)


def _is_unhooked(model: nn.Module) -> bool:
    """Tell whether a model is on the CPU, with no hooks and no parts that torch has compiled."""
    for module in model.modules():
        # Torch has no public way to ask for hooks.
        hooks = (found for name, found in vars(module).items() if name.endswith("_hooks"))
        is_compiled = type(module).__module__.startswith(("torch.jit", "torch._dynamo"))
        if is_compiled or module._compiled_call_impl or "forward" in vars(module) or any(hooks):
            return False
    return all(p.is_cpu and not p._backward_hooks for p in model.parameters())


def _are_labels(y: torch.Tensor) -> bool:
    return y.dtype == torch.int64 and y.dim() == 1 and bool((y >= 0).all())


def _fit_cnns_head(
    optimizer: LocalOptimizer, loss: Measure, samples: list[torch.Tensor], rng: Generator
) -> bool:
    from task.training.fast.cnn.head import fit_last_layer

    labels, features = samples
    is_sgd = type(optimizer) is Sgd and optimizer.plan.total_steps(len(labels)) is not None
    is_usual = loss is cross_entropy and _are_labels(labels) and len(optimizer.parameters) == 2
    if not is_sgd or not is_usual or optimizer.plan.seconds is not None:
        return False
    fit_last_layer(optimizer, labels, features, rng)
    return True


def _is_cnn(model: nn.Module, images: torch.Tensor) -> bool:
    """The loops check no bounds, so the model must be exactly the CNN for these images."""
    kinds = [type(layer) for layer in model.children()]
    if type(model) is not Cnn or kinds != [nn.Conv2d] * 2 + [nn.Linear] * 2 or images.dim() != 4:
        return False
    _, channels, height, width = images.shape
    flat = 64 * ((height - 12) // 4) * ((width - 12) // 4)
    shapes = [(32, channels, 5, 5), (32,), (64, 32, 5, 5), (64,), (512, flat), (512,)]
    parameters = list(model.parameters())
    classes = len(parameters[-1])
    geometries = {(c.stride, c.padding, c.dilation) for c in (model.conv1, model.conv2)}
    return (
        [parameter.shape for parameter in parameters] == [*shapes, (classes, 512), (classes,)]
        and all(parameter.is_contiguous() for parameter in parameters if parameter.dim() < 4)
        and {tensor.dtype for tensor in (images, *parameters)} == {torch.float32}
        and geometries == {((1, 1), (0, 0), (1, 1))}
    )


def _is_fasttext(model: nn.Module, tokens: torch.Tensor) -> bool:
    kinds = [type(layer) for layer in model.children()]
    if type(model) is not nn.Sequential or kinds != [nn.EmbeddingBag, nn.Linear, nn.Linear]:
        return False
    bag, weights = cast(nn.EmbeddingBag, model[0]), list(model.parameters())
    options = (bag.mode, bag.padding_idx, bag.max_norm, bag.scale_grad_by_freq)
    return (
        options == ("mean", 0, None, False)
        and (len(model), len(weights), tokens.dim(), tokens.dtype) == (3, 5, 2, torch.int64)
        and {weight.dtype for weight in weights} in ({torch.float32}, {torch.float64})
        and (weights[1].shape[1], weights[3].shape[1]) == (bag.embedding_dim, len(weights[1]))
    )
