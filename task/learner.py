"""A task's model and data on a device, with NumPy in and out, so that rules need no torch."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import nn

from task import sgd
from task.definition import Task
from task.errors import RefusalError
from task.features import cut_before
from task.layout import Layout
from task.plan import Fit, Plan, RatePolicy, Score
from task.storage import Tensor, Tensors

CPU = torch.device("cpu")
_FORWARD_BATCH = 128
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def seeded_torch(rng: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Drive torch's global generators from `rng`, and leave them as they were."""
    accelerators = [] if device.type == "cpu" else [device]
    kind = device.type if accelerators else "cuda"
    with torch.random.fork_rng(accelerators, device_type=kind):
        seed = int(rng.integers(2**63))
        if accelerators:
            torch.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        yield


def weights_of(model: nn.Module, names: Iterable[str] | None = None) -> Tensors:
    """Copy the model's state, or the named part of it."""
    state = model.state_dict()
    weights = {}
    for name in state if names is None else names:
        tensor = state[name]
        if not isinstance(tensor, torch.Tensor) or tensor.dtype == torch.bfloat16:
            raise RefusalError(f"the model's {name} is not a tensor that NumPy can hold")
        weights[name] = np.array(tensor.cpu().numpy(), order="C")
    return weights


class Learner:
    def __init__(self, task: Task, device: torch.device, rng: np.random.Generator) -> None:
        self.task = task
        self.device = device
        with seeded_torch(rng):
            model: object = task.model()
        if not isinstance(model, nn.Module):
            raise RefusalError(
                f"the model factory returned {type(model).__name__}, not an nn.Module"
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise RefusalError(
                "the model has lazy layers: give them their sizes, or call it once in the factory"
            )
        self.model = model.to(device)
        self.layout = Layout.of(self.model)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise RefusalError("the model has no parameter that can be trained")
        self.samples = len(task.train[1])
        self.test_samples = 0 if task.test is None else len(task.test[1])

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the named tensors, and keep the others."""
        state = self.model.state_dict()
        for name, array in weights.items():
            state[name].copy_(torch.tensor(array))

    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        return weights_of(self.model, names)

    def fit(self, plan: Plan, rng: np.random.Generator, rates: RatePolicy | None = None) -> Fit:
        """Train every parameter that is not frozen."""
        self.model.train()
        augment = self.task.augment
        inputs, targets = self._train
        trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        with seeded_torch(rng, self.device), self._allowing_lone_samples(plan):
            return sgd.train(
                (lambda batch: self.model(augment(batch))) if augment else self.model,
                trained,
                [inputs],
                targets,
                task=self.task,
                plan=plan,
                rng=rng,
                rate_policy=rates,
            )

    def fit_head(self, head: Collection[str], plan: Plan, rng: np.random.Generator) -> None:
        """Train the parameters in `head` on a base that is frozen and in eval mode."""
        parameters = dict(self.model.named_parameters())
        trained = {n: p for n, p in parameters.items() if n in head and p.requires_grad}
        if not trained or not self.samples:
            return
        self.model.eval()
        inputs, targets = self._train
        with seeded_torch(rng, self.device), ExitStack() as stack:
            cut = cut_before(self.model, list(trained.values()), inputs)
            for name, parameter in parameters.items():
                if name not in trained and parameter.requires_grad:
                    stack.callback(parameter.requires_grad_(False).requires_grad_, True)
            features = cut.features(inputs, _FORWARD_BATCH) if cut else [inputs]
            for name in head:
                self.model.get_submodule(name.rpartition(".")[0]).training = True
            stack.enter_context(self._allowing_lone_samples(plan))
            forward = cut.tail if cut else self.model
            sgd.train(forward, trained, features, targets, task=self.task, plan=plan, rng=rng)

    @torch.no_grad()
    def score(self, rng: np.random.Generator) -> Score:
        """Score the model on every held-out sample. There must be one at least."""
        self.model.eval()
        loss = hits = 0.0
        batches = (tensor.split(_FORWARD_BATCH) for tensor in self._test)
        with seeded_torch(rng, self.device):
            for inputs, targets in zip(*batches, strict=True):
                outputs = self.model(inputs.clone())
                loss += float(self.task.loss(outputs, targets)) * len(targets)
                if self.task.score is not None:
                    hits += float(self.task.score(outputs, targets).sum())
        accuracy = None if self.task.score is None else hits / self.test_samples
        return Score(loss=loss / self.test_samples, accuracy=accuracy)

    @torch.no_grad()
    def outputs(self, inputs: Tensor) -> Tensor:
        self.model.eval()
        starts = range(0, len(inputs), _FORWARD_BATCH)
        batches = [self.model(self._on_device(inputs[i : i + _FORWARD_BATCH])) for i in starts]
        if not isinstance(batches[0], torch.Tensor):
            raise RefusalError(f"the model returns {type(batches[0]).__name__}, not one tensor")
        return torch.cat(batches).cpu().numpy()

    @cached_property
    def _train(self) -> list[torch.Tensor]:
        return [self._on_device(values) for values in self.task.train]

    @cached_property
    def _test(self) -> list[torch.Tensor]:
        return [self._on_device(values) for values in self.task.test or ()]

    def _on_device(self, values: Tensor | torch.Tensor) -> torch.Tensor:
        tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values)
        dtype = next(self.model.parameters()).dtype if tensor.is_floating_point() else None
        return tensor.to(self.device, dtype)

    @contextmanager
    def _allowing_lone_samples(self, plan: Plan) -> Iterator[None]:
        """Let BatchNorm use its running statistics on a batch with one value per channel."""

        def choose_mode(norm: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            norm.training = args[0].numel() > args[0].shape[1]

        with ExitStack() as hooks:
            if min(self.samples, plan.batch_size) == 1:
                for module in self.model.modules():
                    if isinstance(module, _BATCH_NORMS) and module.training:
                        hooks.enter_context(module.register_forward_pre_hook(choose_mode))
            yield
