"""A task's model and data on a device, with NumPy in and out, so that rules need no torch."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import nn

from task.common.errors import RefusalError
from task.common.storage import Tensor, Tensors
from task.task import Task, cross_entropy
from task.training import loop as sgd
from task.training.fast.paths import cnn_by_hand, derivatives_by_hand, is_transparent
from task.training.features import Cut, cut_before
from task.training.gradients import Autograd, Derivatives
from task.training.layout import Layout
from task.training.plan import Fit, Plan, RatePolicy, Score

Forward = Callable[..., torch.Tensor]

CPU = torch.device("cpu")
# A CPU is fastest while a batch's activations stay in its cache, and a GPU when it is kept full.
_CPU_FORWARD_BATCH, _GPU_FORWARD_BATCH = 64, 256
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
    def __init__(
        self, task: Task, device: torch.device, rng: np.random.Generator, *, mixed: bool = False
    ) -> None:
        """With `mixed`, training computes in bfloat16 where torch deems that safe."""
        self.task = task
        self.device = device
        self._is_mixed = mixed
        self._forward_batch = _CPU_FORWARD_BATCH if device.type == "cpu" else _GPU_FORWARD_BATCH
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
        for layer in self.model.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and device.type != "cpu":
                layer.sparse = False  # The size of a sparse gradient makes each step wait for it.
        self.layout = Layout.of(self.model)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise RefusalError("the model has no parameter that can be trained")
        self.samples = len(task.train[1])
        self.test_samples = 0 if task.test is None else len(task.test[1])

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the named tensors, and keep the others."""
        state = self.model.state_dict()
        for name, array in weights.items():
            target = state[name]
            if target.is_cpu and target.dtype != torch.bfloat16:
                np.copyto(target.numpy(), array, casting="unsafe")
            else:
                target.copy_(torch.tensor(array))

    def completed(self, received: Tensors) -> Tensors:
        """Return `received` in the model's dtypes, and the model's own for any it lacks."""
        state = self.model.state_dict()
        own = self.weights(name for name in state if name not in received)
        return own | {
            name: array.astype(state[name].new_empty(0, device=CPU).numpy().dtype, copy=False)
            for name, array in received.items()
        }

    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        return weights_of(self.model, names)

    def fit(
        self,
        plan: Plan,
        rng: np.random.Generator,
        rates: RatePolicy | None = None,
        anchor: Mapping[str, Tensor] | None = None,
    ) -> Fit:
        """Train every parameter that is not frozen.

        The plan's proximal term pulls towards `anchor`, or else towards the present weights.
        """
        self.model.train()
        inputs, targets = self._train
        trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        with (
            seeded_torch(rng, self.device),
            self._allowing_lone_samples(plan),
            self._differentiating(trained) as differentiate,
        ):
            return sgd.train(
                differentiate,
                trained,
                [inputs],
                targets,
                task=self.task,
                plan=plan,
                rng=rng,
                rate_policy=rates,
                anchor={name: self._on_device(anchor[name]) for name in trained if anchor},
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
            cut = self._cut_before(trained, inputs)
            for name, parameter in parameters.items():
                if name not in trained and parameter.requires_grad:
                    stack.callback(parameter.requires_grad_(False).requires_grad_, True)
            with self._autocast():
                features = cut.features(inputs, self._forward_batch) if cut else [inputs]
            for name in head:
                self.model.get_submodule(name.rpartition(".")[0]).training = True
            stack.enter_context(self._allowing_lone_samples(plan))
            autograd = Autograd(
                self._mixed(cut.tail if cut else self.model), self.task.loss, trained
            )
            sgd.train(autograd, trained, features, targets, task=self.task, plan=plan, rng=rng)

    def score(self, rng: np.random.Generator) -> Score:
        """Score the model on every held-out sample. There must be one at least."""
        self.model.eval()
        with seeded_torch(rng, self.device):
            return self._score(self._whole_forward(), self._test[:1])

    def score_both(
        self, one: Tensors, other: Tensors, rng: np.random.Generator
    ) -> tuple[Score, Score]:
        """Score two sets of weights. What lies before their first difference runs only once."""
        self.load(one)
        self.model.eval()
        changes = {name: t for name, t in other.items() if not np.array_equal(t, one[name])}
        with seeded_torch(rng, self.device):
            cut, inputs = None, self._test[:1]
            if changes.keys() <= self.layout.positions.keys():
                cut = self._cut_before(changes, inputs[0])
            if cut:
                inputs = cut.features(inputs[0], self._forward_batch)
            forward = cut.tail if cut else self._whole_forward()
            first = self._score(forward, inputs)
            self.load(changes)
            return first, self._score(forward, inputs)

    @torch.no_grad()
    def _score(self, forward: Forward, inputs: Sequence[torch.Tensor]) -> Score:
        batches = (tensor.split(self._forward_batch) for tensor in (self._test[1], *inputs))
        losses, hits = [], []
        for targets, *batch in zip(*batches, strict=True):
            outputs = forward(*(tensor.clone() for tensor in batch))
            losses.append(self.task.loss(outputs, targets) * len(targets))
            if self.task.score is not None:
                hits.append(torch.as_tensor(self.task.score(outputs, targets).sum()))
        accuracy = self._per_sample(hits) if hits else None
        return Score(loss=self._per_sample(losses), accuracy=accuracy)

    def _per_sample(self, sums: list[torch.Tensor]) -> float:
        return float(torch.stack(sums).cpu().double().sum()) / self.test_samples

    @torch.no_grad()
    def outputs(self, inputs: Tensor) -> Tensor:
        self.model.eval()
        size = self._forward_batch
        starts = range(0, len(inputs), size)
        batches = [self.model(self._on_device(inputs[i : i + size])) for i in starts]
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
        tensor = values.detach() if isinstance(values, torch.Tensor) else torch.tensor(values)
        dtype = next(self.model.parameters()).dtype if tensor.is_floating_point() else None
        return tensor.to(self.device, dtype)

    @contextmanager
    def _differentiating(
        self, trained: Mapping[str, torch.Tensor]
    ) -> Iterator[Callable[..., Derivatives]]:
        model, task, augment = self.model, self.task, self.task.augment
        forward = self._mixed((lambda batch: model(augment(batch))) if augment else model)
        autograd = Autograd(forward, task.loss, trained)
        if self._is_mixed:
            yield autograd
        elif by_hand := derivatives_by_hand(model, task, *self._train):
            yield by_hand
        elif task.loss is cross_entropy and is_transparent(model):
            with autograd.factoring(model):
                yield autograd
        else:
            yield autograd

    def _cut_before(self, names: Collection[str], inputs: torch.Tensor) -> Cut | None:
        if all(name.startswith("fc.") for name in names) and (cut := self._cnn_cut(inputs)):
            return cut
        return cut_before(self.model, [self.model.get_parameter(name) for name in names], inputs)

    def _whole_forward(self) -> Forward:
        cut = self._cnn_cut(self._test[0])
        return (lambda batch: cut.tail(*cut.base(batch))) if cut else self.model

    def _cnn_cut(self, inputs: torch.Tensor) -> Cut | None:
        cnn = None if self._is_mixed else cnn_by_hand(self.model, inputs)
        if cnn is None:
            return None
        return Cut(lambda batch: (cnn.features(batch),), self.model.get_submodule("fc"))

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._is_mixed else nullcontext()

    def _mixed(self, forward: Forward) -> Forward:
        """Enter autocast anew for each step, because it caches the weights that it has cast."""

        def in_bfloat16(*inputs: torch.Tensor) -> torch.Tensor:
            with self._autocast():
                outputs = forward(*inputs)
            return outputs.float() if isinstance(outputs, torch.Tensor) else outputs

        return in_bfloat16 if self._is_mixed else forward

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
