"""A torch model on a device, with NumPy in and out, so that an algorithm needs no torch."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from torch import nn

from task.common import RefusalError, Tensor, Tensors
from task.common.lazy import Inputs, read
from task.common.shared_base import BuiltOnce, SharedBase, as_array, as_tensor, is_sharing
from task.training.devices import CPU, seeded_torch
from task.training.layout import Layout

InitialRng = Generator | Callable[[], Generator]


class DeviceModel:
    """Builds a model, moves it to a device, and reads and writes its weights as NumPy arrays.

    A parameter with `requires_grad=False` is frozen. A module that the factory left in eval mode
    stays in it during training if all its parameters are frozen, and so does a normalisation layer
    within a module that trains. The running statistics of such a module are frozen too.
    Whatever does not train may be in bfloat16.

    Args:
        build: Returns the `nn.Module`.
        device: Where the model computes.
        rng: Seeds the initial weights. It may be a function, which a copied model never calls.
        share_base: Whether a `SharingFactory` may share its frozen parameters with other models.

    Attributes:
        model: The `nn.Module`.
        layout: The names of its parameters, buffers and layers.
        frozen: The names of its frozen tensors.
        shared_base: Those of them that it shares with other models, if any.
        forward_batch: The batch size for scoring and predicting.

    Raises:
        RefusalError: If `build` returns something that cannot be trained.
    """

    def __init__(
        self,
        build: Callable[[], object],
        device: torch.device,
        rng: InitialRng,
        *,
        share_base: bool = False,
    ) -> None:
        model, self.shared_base = _built(build, device, rng, share_base)
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise RefusalError(f"the model factory returned {kind}, not an nn.Module")
        once = self.shared_base.once
        once(_require_trainable, model)
        is_there = device == CPU and once(_is_on_cpu, model)  # Even moving nothing is slow.
        self.model = model if is_there else model.to(device)
        self.device = device
        self.layout, self.frozen = once(Layout.of, self.model), once(_frozen_names, self.model)
        self._real_dtype = once(_real_dtype, self.model)
        modules = list(self.model.modules())
        self._in_eval = (
            [] if all(m.training for m in modules) else _modules_kept_in_eval(self.model)
        )
        self._recurrent = {m: m.dropout for m in modules if isinstance(m, nn.RNNBase)}
        # A CPU is fastest while a batch's activations stay in its cache, and a GPU when it is full.
        self.forward_batch = 64 if device.type == "cpu" else 256
        for layer in modules if device.type != "cpu" else ():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # Each step would wait for the size of a sparse gradient.

    def start_training(self, modules: Iterable[nn.Module] | None = None) -> None:
        """Put the model, or only these `modules`, in training mode, except for the frozen parts.

        cuDNN cannot take a gradient through a recurrent layer in eval mode. So such a layer is
        always in training mode, and loses its dropout where it would have been in eval mode.
        """
        self.model.train(modules is None)
        for module in modules or ():
            module.training = True
        for module in self._in_eval:
            module.training = False
        for layer, dropout in self._recurrent.items():
            layer.dropout = dropout if layer.training else 0.0
            layer.training = True

    def norms_that_train(self) -> list[nn.Module]:
        """Return the normalisation layers whose running statistics training updates."""
        return [m for m in self.model.modules() if has_statistics(m) and m not in self._in_eval]

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the tensors that `weights` names, and keep the others."""
        state, shared = self.model.state_dict(), self.shared_base.array_of
        for name, array in weights.items():
            if array is not shared(name, state[name]):
                overwrite(state[name], array)

    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        """Return a copy of the model's state, or of the named tensors.

        A shared base is not copied: its arrays are returned as they are, read-only.
        """
        state, shared = self.model.state_dict(), self.shared_base.array_of
        weights = {}
        for name in state if names is None else names:
            tensor = state[name]
            if not isinstance(tensor, torch.Tensor):
                raise RefusalError(f"the model's {name} is not a tensor that NumPy can hold")
            array = shared(name, tensor)
            weights[name] = np.array(as_array(tensor.cpu()), order="C") if array is None else array
        return weights

    def forms(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Return the dtype and the shape of each tensor of the model's state."""
        return self.shared_base.once(_forms, self.model)

    def completed(self, received: Tensors) -> Tensors:
        """Return `received` in the model's dtypes, with the model's own for any that it lacks."""
        forms = self.forms()
        lacking = [name for name in forms if name not in received]
        weights = self.weights(lacking) if lacking else {}
        return weights | {n: t.astype(forms[n][0], copy=False) for n, t in received.items()}

    def on_device(self, values: Tensor | torch.Tensor) -> torch.Tensor:
        """Move `values` to the device. Real numbers get the model's dtype, but never bfloat16."""
        tensor = values.detach() if isinstance(values, torch.Tensor) else as_tensor(values)
        return tensor.to(self.device, self._real_dtype if tensor.is_floating_point() else None)

    @torch.no_grad()
    def outputs(self, inputs: Inputs) -> Tensor:
        """Return the model's outputs for `inputs`, computed in eval mode and in batches."""
        self.model.eval()
        outputs = RowBuffer()
        for start in range(0, len(inputs), self.forward_batch):
            batch = self.model(self.on_device(read(inputs[start : start + self.forward_batch])))
            if not isinstance(batch, torch.Tensor):
                raise RefusalError(f"the model returns {type(batch).__name__}, not one tensor")
            outputs.add(batch)
        return outputs.rows.cpu().numpy()


def overwrite(target: torch.Tensor, array: Tensor) -> None:
    """Copy `array` into a tensor of a model's state, in that tensor's dtype."""
    if target.is_cpu:
        np.copyto(as_array(target), array, casting="unsafe")
    else:
        target.copy_(as_tensor(array))


class RowBuffer:
    """Collects a small result of every batch in one block of memory.

    Kept one by one, such results would lie between the batches' large blocks, which malloc then
    cannot reuse. Memory would grow as if the batches themselves were kept.
    """

    def __init__(self) -> None:
        self._buffer, self._count = torch.empty(0), 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: torch.Tensor) -> None:
        """Append along the first axis. A single number is one row."""
        rows = torch.atleast_1d(rows)
        if self._count and rows.shape[1:] != self._buffer.shape[1:]:
            raise RefusalError("the model's outputs or the targets differ in shape between batches")
        end = self._count + len(rows)
        if end > len(self._buffer):
            grown = rows.new_empty(2 * end, *rows.shape[1:])
            if self._count:
                grown[: self._count] = self.rows
            self._buffer = grown
        self._buffer[self._count : end] = rows
        self._count = end

    @property
    def rows(self) -> torch.Tensor:
        """All the rows so far."""
        return self._buffer[: self._count]


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return as_array(torch.empty(0, dtype=dtype, device=CPU)).dtype


def _built(
    build: Callable[[], object], device: torch.device, rng: InitialRng, share_base: bool
) -> tuple[object, SharedBase]:
    if share_base and isinstance(build, BuiltOnce) and build.only_copies:
        return build.build_on_shared_base(device)
    with seeded_torch(rng() if callable(rng) else rng):
        if share_base and is_sharing(build):
            return build.build_on_shared_base(device)
        return build(), SharedBase()


def _forms(model: nn.Module) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    state = model.state_dict(keep_vars=True).items()
    return {name: (_numpy_dtype(t.dtype), tuple(t.shape)) for name, t in state}


def _real_dtype(model: nn.Module) -> torch.dtype:
    return next(p.dtype for p in model.parameters() if p.dtype != torch.bfloat16)


def _require_trainable(model: nn.Module) -> None:
    parameters = dict(model.named_parameters())
    if any(map(nn.parameter.is_lazy, parameters.values())):
        raise RefusalError(
            "the model has lazy layers: give them their sizes, or call it once in the factory"
        )
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise RefusalError("the model has no parameter that can be trained")
    for name, parameter in parameters.items():
        if parameter.requires_grad and parameter.dtype == torch.bfloat16:
            raise RefusalError(
                f"the model's {name} trains in bfloat16, which rounds small updates away: freeze "
                "it, or keep it in float32"
            )


def _is_on_cpu(model: nn.Module) -> bool:
    return all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))


def _modules_kept_in_eval(model: nn.Module) -> list[nn.Module]:
    """Return the modules that are meant to stay in eval mode while the others train.

    Libraries return whole models in eval mode, so the mode alone does not tell. It counts for a
    module whose parameters are all frozen, and for a normalisation layer whose parent trains.
    """
    kept: dict[nn.Module, None] = {}
    for parent in model.modules():
        for module in parent.children():
            if module.training or module in kept:
                continue
            trains = [parameter.requires_grad for parameter in module.parameters()]
            if (trains and not any(trains)) or (parent.training and has_statistics(module)):
                kept |= dict.fromkeys(inner for inner in module.modules() if not inner.training)
    return list(kept)


def _frozen_names(model: nn.Module) -> tuple[str, ...]:
    """Name the parameters that do not train, and the statistics that are not updated."""
    frozen = {id(parameter) for parameter in model.parameters() if not parameter.requires_grad}
    for module in filter(has_statistics, _modules_kept_in_eval(model)):
        frozen.update(map(id, module.buffers(recurse=False)))
    state = model.state_dict(keep_vars=True) if frozen else {}
    return tuple(name for name, tensor in state.items() if id(tensor) in frozen)


def has_statistics(module: nn.Module) -> bool:
    """Tell whether a module keeps running statistics, as BatchNorm does."""
    return getattr(module, "running_mean", None) is not None
