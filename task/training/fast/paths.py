"""Decides which faster way of computing gives a model on a CPU the same result as torch's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from task.models import Cnn
from task.task import Task, cross_entropy
from task.training.augment import crop_and_flip
from task.training.gradients import Derivatives

if TYPE_CHECKING:
    from task.training.fast.cnn import CnnByHand


def is_transparent(model: nn.Module) -> bool:
    """Tell whether a model runs only known code, and so cannot notice a shortcut.

    Torch has no public way to ask for hooks.
    """
    for module in model.modules():
        known = type(module) is Cnn or type(module).__module__.startswith("torch.nn.modules.")
        hooks = (found for name, found in vars(module).items() if name.endswith("_hooks"))
        if not known or "forward" in vars(module) or any(hooks):
            return False
    return all(p.is_cpu and not p._backward_hooks for p in model.parameters())


def cnn_by_hand(model: nn.Module, images: torch.Tensor) -> CnnByHand | None:
    """Its loops check no bounds, so the model must be exactly the CNN for these images."""
    if type(model) is not Cnn or images.dim() != 4 or not is_transparent(model):
        return None
    convolutions = model.conv1, model.conv2
    if [type(layer) for layer in model.children()] != [nn.Conv2d] * 2 + [nn.Linear] * 2:
        return None
    _, channels, height, width = images.shape
    flat = 64 * ((height - 12) // 4) * ((width - 12) // 4)
    shapes = [(32, channels, 5, 5), (32,), (64, 32, 5, 5), (64,), (512, flat), (512,)]
    parameters = list(model.parameters())
    if (
        [parameter.shape for parameter in parameters[:-2]] != shapes
        or {tensor.dtype for tensor in (images, *parameters)} != {torch.float32}
        or any((c.stride, c.padding, c.dilation) != ((1, 1), (0, 0), (1, 1)) for c in convolutions)
    ):
        return None
    from task.training.fast.cnn import CnnByHand  # Numba is slow to import.

    return CnnByHand(model)


def _is_fasttext(model: nn.Module, tokens: torch.Tensor) -> bool:
    kinds, weights = [type(layer) for layer in model.children()], list(model.parameters())
    if type(model) is not nn.Sequential or kinds != [nn.EmbeddingBag, nn.Linear, nn.Linear]:
        return False
    bag = cast(nn.EmbeddingBag, model[0])
    return (
        (bag.mode, bag.padding_idx, bag.max_norm, bag.scale_grad_by_freq)
        == ("mean", 0, None, False)
        and (len(model), len(weights), tokens.dim(), tokens.dtype) == (3, 5, 2, torch.int64)
        and {weight.dtype for weight in weights} in ({torch.float32}, {torch.float64})
        and (weights[1].shape[1], weights[3].shape[1]) == (bag.embedding_dim, len(weights[1]))
    )


def derivatives_by_hand(
    model: nn.Module, task: Task, inputs: torch.Tensor, targets: torch.Tensor
) -> Callable[..., Derivatives] | None:
    """Return a stand-in for autograd, if the model and the task are the usual ones."""
    if task.loss is not cross_entropy or not is_transparent(model):
        return None
    are_labels = targets.dtype == torch.int64 and targets.dim() == 1 and bool((targets >= 0).all())
    if not are_labels or not all(parameter.requires_grad for parameter in model.parameters()):
        return None
    if task.augment is None and _is_fasttext(model, inputs):
        from task.training.fast.fasttext import FastTextByHand

        return FastTextByHand(model)
    if task.augment is None:
        return cnn_by_hand(model, inputs)
    cnn = cnn_by_hand(model, inputs) if task.augment is crop_and_flip else None
    return (lambda labels, images: cnn(labels, crop_and_flip(images))) if cnn else None
