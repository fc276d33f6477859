"""A torch model on a device, with NumPy in and out, so that an algorithm needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random import Generator
from torch import nn

from task.common import RefusalError, Tensor, Tensors
from task.data.lazy import Inputs, read
from task.training.frozen import frozen_names, kept_in_eval
from task.training.layout import Layout
from task.training.row_buffer import RowBuffer

CPU = torch.device("cpu")


@contextmanager
def seeded_torch(rng: Generator, device: torch.device = CPU) -> Iterator[None]:
    """Drive torch's global generators from `rng`, and leave them as they were."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        seed = int(rng.integers(2**63))
        if accelerators:
            torch.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        yield


class DeviceModel:
    def __init__(self, build: Callable[[], object], device: torch.device, rng: Generator) -> None:
        with seeded_torch(rng):
            model = build()
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise RefusalError(f"the model factory returned {kind}, not an nn.Module")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise RefusalError(
                "the model has lazy layers: give them their sizes, or call it once in the factory"
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise RefusalError("the model has no parameter that can be trained")
        self.model, self.device = model.to(device), device
        self.layout = Layout.of(self.model)
        self._in_eval = kept_in_eval(self.model)
        self._recurrent = {m: m.dropout for m in self.model.modules() if isinstance(m, nn.RNNBase)}
        self.frozen = frozen_names(self.model, self._in_eval)
        # A CPU is fastest while a batch's activations stay in its cache, and a GPU when it is full.
        self.forward_batch = 64 if device.type == "cpu" else 256
        for layer in self.model.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and device.type != "cpu":
                layer.sparse = False  # The size of a sparse gradient makes each step wait for it.

    def start_training(self, modules: Iterable[nn.Module] | None = None) -> None:
        """Put the model, or only these `modules`, in training mode, but for what is frozen.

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

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the named tensors, and keep the others."""
        state = self.model.state_dict()
        for name, array in weights.items():
            target = state[name]
            if target.is_cpu and target.dtype != torch.bfloat16:
                np.copyto(target.numpy(), array, casting="unsafe")
            else:
                target.copy_(torch.tensor(array))

    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        """Copy the model's state, or the named part of it."""
        state = self.model.state_dict()
        weights = {}
        for name in state if names is None else names:
            tensor = state[name]
            if not isinstance(tensor, torch.Tensor) or tensor.dtype == torch.bfloat16:
                raise RefusalError(f"the model's {name} is not a tensor that NumPy can hold")
            weights[name] = np.array(tensor.cpu().numpy(), order="C")
        return weights

    def forms(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Return the dtype and the shape of each tensor of the model's state."""
        state = self.model.state_dict().items()
        return {n: (t.new_empty(0, device=CPU).numpy().dtype, tuple(t.shape)) for n, t in state}

    def completed(self, received: Tensors) -> Tensors:
        """Return `received` in the model's dtypes, and the model's own for any it lacks."""
        forms = self.forms()
        weights = self.weights(name for name in forms if name not in received)
        return weights | {n: t.astype(forms[n][0], copy=False) for n, t in received.items()}

    def on_device(self, values: Tensor | torch.Tensor) -> torch.Tensor:
        """Move `values` to the device, and give real numbers the model's dtype."""
        tensor = values.detach() if isinstance(values, torch.Tensor) else torch.tensor(values)
        dtype = next(self.model.parameters()).dtype if tensor.is_floating_point() else None
        return tensor.to(self.device, dtype)

    @torch.no_grad()
    def outputs(self, inputs: Inputs) -> Tensor:
        """Run the model in eval mode."""
        self.model.eval()
        found = RowBuffer()
        for start in range(0, len(inputs), self.forward_batch):
            batch = self.model(self.on_device(read(inputs[start : start + self.forward_batch])))
            if not isinstance(batch, torch.Tensor):
                raise RefusalError(f"the model returns {type(batch).__name__}, not one tensor")
            found.add(batch)
        return found.rows.cpu().numpy()
