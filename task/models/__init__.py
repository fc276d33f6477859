"""The models. Each is a `factory(input_shape, num_classes)`."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import nn

from task.common import SettingsError, suggestion
from task.common.plugins import is_reference, load_reference
from task.data.spec import DataSpec
from task.data.tuning import Tuning
from task.models.builtin import Cnn as Cnn
from task.models.builtin import cnn, fasttext, linear, mlp, resnet18, vgg11

ModelFactory = Callable[[tuple[int, ...], int], nn.Module]

MODELS = {factory.__name__: factory for factory in (linear, mlp, cnn, resnet18, vgg11, fasttext)}


def find_model(name: str) -> ModelFactory:
    """Return a built-in factory, or the user's own `module:factory` or `file.py:factory`."""
    if is_reference(name):
        return cast(ModelFactory, load_reference(name))
    if name not in MODELS:
        allowed = f"one of {', '.join(MODELS)}, or file.py:factory"
        raise SettingsError(f"model must be {allowed}; got {name!r}.{suggestion(name, MODELS)}")
    return MODELS[name]


def model_for(name: str, spec: DataSpec, tuning: Tuning | None = None) -> Callable[[], nn.Module]:
    """Return what builds the model called `name` for this data."""
    factory = find_model(name)
    if name in MODELS and (name == "fasttext") != (spec.kind == "tokens"):
        raise SettingsError(f"model {name} cannot take {spec.kind}. Leave model at auto.")
    return partial(factory, spec.input_shape, spec.outputs)


def spec_for(name: str, spec: DataSpec, image_size: int | None) -> DataSpec:
    """Return `spec` with the inputs that the model called `name` was pretrained on, if it was."""
    return spec
