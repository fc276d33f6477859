"""Recognises the models and the labels that a fast path was written for.

A fast path skips code that plain PyTorch would run, so whatever is unknown fails these tests.
"""

from typing import cast

import torch
from torch import nn

from task.models.builtin import Cnn

# Torch has no public way to ask for hooks.
_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]


def is_torch_layer(module: nn.Module) -> bool:
    """Tell whether a module is one of torch's own, and not a subclass of one."""
    return type(module).__module__.startswith("torch.nn.modules.")


def runs_only_known_code(model: nn.Module) -> bool:
    """Tell whether a model is on the CPU, unhooked, and has only torch's layers or the `Cnn`."""
    is_known = all(type(module) is Cnn or is_torch_layer(module) for module in model.modules())
    return is_known and is_unhooked_on_cpu(model)


def is_stack_or_resnet(model: nn.Module) -> bool:
    """Tell whether a model has only torch's layers and the parts of torchvision's ResNets."""
    return all(
        is_torch_layer(module) or type(module).__module__ == "torchvision.models.resnet"
        for module in model.modules()
    )


def is_unhooked_on_cpu(model: nn.Module) -> bool:
    """Tell whether a model is on the CPU and `has_no_hooks`."""
    return has_no_hooks(model) and all(parameter.is_cpu for parameter in model.parameters())


def has_no_hooks(model: nn.Module) -> bool:
    """Tell whether a model has no hooks, no patched `forward` and no compiled parts."""
    for module in model.modules():
        hooks = map(vars(module).get, _HOOKS)
        is_compiled = type(module).__module__.startswith(("torch.jit", "torch._dynamo"))
        if is_compiled or module._compiled_call_impl or "forward" in vars(module) or any(hooks):
            return False
    return not any(p._backward_hooks for p in model.parameters())


def are_class_labels(y: torch.Tensor) -> bool:
    """Tell whether the targets are on the CPU, and one class for each sample, none ignored."""
    return y.is_cpu and y.dtype == torch.int64 and y.dim() == 1 and y.numpy().min(initial=0) >= 0


def _geometries(model: nn.Module) -> set[object]:
    """Return the geometries of the CNN's convolutions, or none if it has other layers."""
    layers = dict(model.named_children())
    kinds = [(name, type(layer)) for name, layer in layers.items()]
    usual = [("conv1", nn.Conv2d), ("conv2", nn.Conv2d), ("fc1", nn.Linear), ("fc", nn.Linear)]
    if type(model) is not Cnn or kinds != usual or len(list(model.parameters())) != 8:
        return set()
    return {
        (c.stride, c.padding, c.dilation, c.groups, c.padding_mode)
        for c in (model.conv1, model.conv2)
    }


def is_small_cnn(model: nn.Module, images: torch.Tensor) -> bool:
    """Tell whether a model is the built-in CNN, with the padded kernels for small images."""
    return images.dim() == 4 and _geometries(model) == {((1, 1), (1, 1), (1, 1), 1, "zeros")}


def is_cnn(model: nn.Module, images: torch.Tensor) -> bool:
    """Tell whether a model is exactly the built-in CNN for these images, in float32.

    Every shape is compared, because the compiled loops check no bounds.
    """
    if images.dim() != 4 or _geometries(model) != {((1, 1), (0, 0), (1, 1), 1, "zeros")}:
        return False
    _, channels, height, width = images.shape
    flat = 64 * ((height - 12) // 4) * ((width - 12) // 4)
    shapes = [(32, channels, 5, 5), (32,), (64, 32, 5, 5), (64,), (512, flat), (512,)]
    parameters = list(model.parameters())
    classes = len(parameters[-1])
    return (
        [parameter.shape for parameter in parameters] == [*shapes, (classes, 512), (classes,)]
        and min(height, width) >= 16
        and all(parameter.is_contiguous() for parameter in parameters if parameter.dim() < 4)
        and {tensor.dtype for tensor in (images, *parameters)} == {torch.float32}
    )


def is_fasttext(model: nn.Module, tokens: torch.Tensor) -> bool:
    """Tell whether a model has the built-in fastText's layers, and these are its inputs."""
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
