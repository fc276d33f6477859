"""Recognises a model that is only linear layers and ReLUs, whoever wrote its class.

Its steps then skip its `forward`, so that must be shown to do nothing else, on any call. The
bytecode shows that it can reach no state, and `torch.fx` shows which layers it calls.
"""

import dis
import math
import operator
from collections.abc import Iterable
from types import FunctionType
from typing import NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from task.training.fast.recognition import is_torch_layer

_RELUS = {nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"}
_RESHAPES = {nn.Flatten, torch.flatten, "flatten", "view", "reshape"}
_SHAPE_QUERIES = {"size", getattr, operator.getitem}
_ATTRIBUTES = {"nn", "functional", "relu", "relu_", "flatten", "view", "reshape", "size", "shape"}
_GLOBALS = (torch, nn, functional, functional.relu, torch.relu, torch.flatten)
_MOST_REMEMBERED = 16


class Layer(NamedTuple):
    """One linear layer of a perceptron, by its name in the model."""

    name: str
    has_relu: bool


_known: dict[object, tuple[Layer, ...]] = {}


def perceptron_layers(model: nn.Module, inputs: torch.Tensor) -> tuple[Layer, ...]:
    """Return the layers that the model runs its flattened `inputs` through, or none at all.

    The model must be without hooks. The layers hold each of its parameters once, all in float32,
    and the last gives a logit for each class. Every shape is compared, because the compiled loops
    check no bounds.
    """
    if inputs.dtype != torch.float32:
        return ()
    modules = dict(model.named_modules(remove_duplicate=False))
    # Tracing takes longer than a small client trains, and each client has a model of its own.
    key = inputs.shape[1:], *(_structure(name, module) for name, module in modules.items())
    if key not in _known:
        if len(_known) == _MOST_REMEMBERED:
            _known.clear()
        _known[key] = _trace(model, inputs.new_zeros(2, *inputs.shape[1:]))
    layers = _known[key]
    return layers if layers and _fit_together([modules[n] for n, _ in layers], inputs) else ()


def _structure(name: str, module: nn.Module) -> object:
    """Return all of a module that the result of `_trace` depends on."""
    kind, own = type(module), module._parameters.items()
    forms = [(key, tensor.shape, tensor.dtype) for key, tensor in own if tensor is not None]
    lookalikes = _ATTRIBUTES.intersection(vars(module))
    return name, kind, kind.forward, *_whole_numbers(module), *forms, *lookalikes


def _whole_numbers(module: nn.Module) -> list[tuple[str, int]]:
    return [item for item in vars(module).items() if type(item[1]) in (int, bool)]


@torch.no_grad()
def _trace(model: nn.Module, probe: torch.Tensor) -> tuple[Layer, ...]:
    if not all(map(_is_stateless, model.modules())):
        return ()
    try:
        layers = _chain(model, fx.Tracer().trace(model).nodes)
        # Reshaping keeps the entries' order, so a row for each sample means that it only flattens.
        has_rows = bool(layers) and model(probe).shape[:-1] == (len(probe),)
    except Exception:  # If the fault is the model's own, the plain path raises it again.
        return ()
    held = {f"{name}.{kind}" for name, _ in layers for kind in ("weight", "bias")}
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return layers if has_rows and held == names else ()


def _is_stateless(module: nn.Module) -> bool:
    """Tell whether a module is torch's, or its `forward` can only read the module and call torch.

    It may read the module's layers and whole numbers, and name the few operations of a perceptron.
    """
    forward, own = type(module).forward, {*module._modules, *dict(_whole_numbers(module))}
    if any(hasattr(module, name) for name in _ATTRIBUTES - own):
        return False  # Under such a name as `relu`, a function of its own could do anything.
    if is_torch_layer(module):
        return True
    if type(forward) is not FunctionType or type(module).__call__ is not nn.Module.__call__:
        return False

    def is_harmless(step: dis.Instruction) -> bool:
        if step.opname == "LOAD_GLOBAL":
            return any(forward.__globals__.get(step.argval) is known for known in _GLOBALS)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return step.argval in own | _ATTRIBUTES
        return step.opcode not in dis.hasname and step.opname != "MAKE_FUNCTION"

    has_other_inputs = forward.__closure__ or forward.__defaults__ or forward.__kwdefaults__
    return not has_other_inputs and all(map(is_harmless, dis.get_instructions(forward)))


def _chain(model: nn.Module, nodes: Iterable[fx.Node]) -> tuple[Layer, ...]:
    """Return the layers if each node takes the one before: reshapes, then layers and ReLUs."""
    latest, *steps, output = nodes
    layers: list[Layer] = []
    for node in steps:
        is_module = node.op == "call_module"
        operation = type(model.get_submodule(str(node.target))) if is_module else node.target
        if operation in _SHAPE_QUERIES:
            continue
        if not node.args or node.args[0] is not latest:
            return ()
        if operation is nn.Linear:
            layers.append(Layer(str(node.target), has_relu=False))
        elif operation in _RELUS and layers:
            layers[-1] = layers[-1]._replace(has_relu=True)
        elif layers or operation not in _RESHAPES:
            return ()
        latest = node
    return tuple(layers) if output.args[0] is latest else ()


def _fit_together(linears: list[nn.Module], inputs: torch.Tensor) -> bool:
    """Tell whether each layer takes what the one before gives, and has parameters of its own."""
    width, tensors = math.prod(inputs.shape[1:]), list[torch.Tensor]()
    for linear in linears:
        weight, bias = linear._parameters["weight"], linear._parameters["bias"]
        if weight is None or bias is None or weight.shape != (*bias.shape, width):
            return False
        width, tensors = len(bias), [*tensors, weight, bias]
    return (
        width > 1  # A single output is a log-odds, which has another loss.
        and len(set(map(id, tensors))) == len(tensors)
        and all(type(t) is nn.Parameter and t.requires_grad and t.is_contiguous() for t in tensors)
        and {tensor.dtype for tensor in tensors} == {torch.float32}
    )
