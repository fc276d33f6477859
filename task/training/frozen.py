"""The part of a model that its factory has frozen."""

from torch import nn


def kept_in_eval(model: nn.Module) -> list[nn.Module]:
    """Return the modules that are meant to stay in eval mode while the others train.

    Libraries return whole models in eval mode, so that alone says nothing. It is meant for a part
    whose parameters are all frozen, and for a normalisation layer whose parent is training.
    """
    if all(module.training for module in model.modules()):
        return []
    kept: dict[nn.Module, None] = {}
    for parent in model.modules():
        for module in parent.children():
            if module.training or module in kept:
                continue
            trains = [parameter.requires_grad for parameter in module.parameters()]
            if (trains and not any(trains)) or (parent.training and _has_statistics(module)):
                kept |= dict.fromkeys(inner for inner in module.modules() if not inner.training)
    return list(kept)


def frozen_names(model: nn.Module, in_eval: list[nn.Module]) -> tuple[str, ...]:
    """Name the parameters that do not train, and the statistics that are not updated."""
    frozen = {id(parameter) for parameter in model.parameters() if not parameter.requires_grad}
    for module in filter(_has_statistics, in_eval):
        frozen.update(map(id, module.buffers(recurse=False)))
    state = model.state_dict(keep_vars=True) if frozen else {}
    return tuple(name for name, tensor in state.items() if id(tensor) in frozen)


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None
