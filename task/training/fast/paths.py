"""Decides which fast path can run a model.

The modules of `kernels` are imported only when a model needs them, because Numba is slow to load.
"""

from bdb import BdbQuit
from collections.abc import Collection
from functools import partial

import torch
from numpy.random import Generator
from torch import fx, nn

from task.config.plan import Fit
from task.models.builtin import Cnn
from task.objectives.losses import cross_entropy, top1_correct
from task.objectives.objective import Objective
from task.training.batches import Augment, DeviceSamples, Stream, crop_and_flip
from task.training.fast import FastPath, SplitModel
from task.training.fast.factored import FactoredAutograd
from task.training.fast.fusion import MOST_THREADS
from task.training.fast.manual_backward import (
    SMALL_BATCH,
    SMALLEST_FACTORED,
    PerceptronGradients,
    SmallCnnGradients,
    last_layer_gradients,
)
from task.training.fast.perceptron import perceptron_layers
from task.training.fast.recognition import (
    are_class_labels,
    is_cnn,
    is_fasttext,
    is_small_cnn,
    is_stack_or_resnet,
    is_unhooked_on_cpu,
    runs_only_known_code,
)
from task.training.fast.small_maps import has_large_kernels, with_taps
from task.training.loop import Autograd, Forward, GradientFunction, train
from task.training.optimizers import LocalOptimizer, Sgd
from task.training.passes import with_augmentation

_SMALLEST_SIDE = 16
"""Smaller images gain little from fusion, so they keep plain PyTorch's rounding."""
_MAX_FEATURE_BYTES = 1 << 30
_PROBE_ROWS = 3


def choose_paths(*, enabled: bool, mixed: bool) -> FastPath:
    """Return the paths for the settings `fast-paths` and `mixed-precision`."""
    if not enabled:
        return FastPath()
    return CachedFeatures() if mixed else CpuPaths()


class CachedFeatures(FastPath):
    """Splits any model that `torch.fx` can trace, so that a frozen base runs once per sample.

    A few samples are tried first. The split is used only if it gives the model's exact outputs on
    them, and if the features of all the samples take at most 1 GiB.
    """

    @torch.no_grad()
    def split(
        self, model: nn.Module, head: Collection[str], inputs: torch.Tensor
    ) -> SplitModel | None:
        if not head:
            return None
        probe = inputs[:_PROBE_ROWS]
        try:
            split = self._divide(model, {id(model.get_parameter(name)) for name in head})
            features = split.base(probe.clone())
            first = split.base(probe[:1].clone())
            row_per_sample = all(
                len(many) == len(probe) and one.shape == (1, *many.shape[1:])
                for many, one in zip(features, first, strict=True)
            )
            small = sum(one.nbytes for one in first) * len(inputs) <= _MAX_FEATURE_BYTES
            faithful = torch.equal(split.tail(*features), model(probe.clone()))
        except BdbQuit:  # The user has left the debugger.
            raise
        except Exception:  # Tracing runs the user's code, which may fail in any way.
            return None
        return split if features and row_per_sample and small and faithful else None

    def _divide(self, model: nn.Module, head: set[int]) -> SplitModel:
        """Split the model in front of the parameters with these ids, without checking it."""
        return _split_graph(fx.symbolic_trace(model), head)


class CpuPaths(CachedFeatures):
    """Compiled loops for perceptrons, the CNN and fastText, and a faster autograd for the rest."""

    def differentiate(
        self, model: nn.Module, plain: Autograd, augment: Augment, x: torch.Tensor, y: torch.Tensor
    ) -> GradientFunction | None:
        if plain.loss is not cross_entropy or not is_unhooked_on_cpu(model):
            return None
        if augment is None and are_class_labels(y) and (layers := perceptron_layers(model, x)):
            return PerceptronGradients(layers, plain.parameters)
        return _for_built_in(model, augment, x, y) or _for_any_model(model, plain, x)

    def forward(self, model: nn.Module, plain: Forward) -> Forward | None:
        # Only known code: with activation checkpointing, the backward pass would rerun a
        # convolution in torch's own way, and this path cannot fall back to plain PyTorch.
        if has_large_kernels(model) and is_stack_or_resnet(model) and is_unhooked_on_cpu(model):
            return with_taps(plain)
        return None

    def fit(
        self,
        step: GradientFunction,
        optimizer: LocalOptimizer,
        samples: DeviceSamples,
        rng: Generator,
    ) -> Fit | None:
        if not isinstance(step, PerceptronGradients) or isinstance(samples, Stream):
            return None
        plan = optimizer.plan
        is_plain = type(optimizer) is Sgd and not (plan.momentum or plan.prox_mu)
        is_counted = plan.seconds is None and plan.total_steps(len(samples[0]))
        # A smaller model would not make up for the time and the memory that loading Numba takes.
        is_large = any(weight.numel() >= SMALLEST_FACTORED for weight in step.weights)
        is_quicker = plan.batch_size <= SMALL_BATCH and torch.get_num_threads() <= MOST_THREADS
        if not (is_plain and is_counted and is_large and is_quicker):
            return None
        from task.training.fast.kernels.perceptron import fit_perceptron

        return fit_perceptron(step, plan, samples, rng)

    def with_tail(
        self, model: nn.Module, tail: Autograd, augment: Augment, x: torch.Tensor
    ) -> GradientFunction | None:
        if not (is_cnn(model, x) and _may_skip_autograd(model, augment)):
            return None
        from task.training.fast.kernels.cnn import CompiledCnn

        return with_augmentation(CompiledCnn(model, tail), augment)

    def split(
        self, model: nn.Module, head: Collection[str], inputs: torch.Tensor
    ) -> SplitModel | None:
        is_last_layer = all(name.startswith("fc.") for name in head)
        if is_last_layer and is_cnn(model, inputs) and runs_only_known_code(model):
            from task.training.fast.kernels.cnn import CompiledCnn

            last = model.get_submodule("fc")
            return SplitModel(CompiledCnn(model).features, last, _fit_cnn_head, is_pure=True)
        if head and is_last_layer and is_small_cnn(model, inputs) and runs_only_known_code(model):
            # Its features are small, and its split is known to be exact, so nothing is tried.
            return self._divide(model, {id(model.get_parameter(name)) for name in head})
        return super().split(model, head, inputs)

    def _divide(self, model: nn.Module, head: set[int]) -> SplitModel:
        """Skip the tracing where the head is the last layer of a known model."""
        if (type(model) is Cnn or type(model) is nn.Sequential) and runs_only_known_code(model):
            last = model[-1] if isinstance(model, nn.Sequential) else model.fc
            uses = [p for _, p in model.named_parameters(remove_duplicate=False) if id(p) in head]
            if type(last) is nn.Linear and list(map(id, uses)) == [id(last.weight), id(last.bias)]:
                base = model[:-1] if isinstance(model, nn.Sequential) else model.before_head
                return SplitModel(lambda inputs: (base(inputs),), last, _fit_last_layer)
        return super()._divide(model, head)


def _for_built_in(
    model: nn.Module, augment: Augment, x: torch.Tensor, y: torch.Tensor
) -> GradientFunction | None:
    """Return the gradient function that was written for this very model, if there is one."""
    *_, last = model.parameters()
    has_logits = last.numel() > 1  # A single output is a log-odds, which has another loss.
    if not (has_logits and _may_skip_autograd(model, augment) and are_class_labels(y)):
        return None
    if augment is None and is_fasttext(model, x):
        from task.training.fast.kernels.fasttext import CompiledFastText

        return CompiledFastText(model)
    if is_cnn(model, x):
        from task.training.fast.kernels.cnn import CompiledCnn

        return with_augmentation(CompiledCnn(model), augment)
    return with_augmentation(SmallCnnGradients(model), augment) if is_small_cnn(model, x) else None


def _for_any_model(model: nn.Module, plain: Autograd, x: torch.Tensor) -> Autograd | None:
    """Return `FactoredAutograd` if the model convolves images, or has a large layer."""
    is_image = x.dim() == 4 and min(x.shape[2:]) >= _SMALLEST_SIDE
    is_small_image = x.dim() == 4 and not is_image
    has_maps = is_image and any(p.dim() == 4 for p in model.parameters())
    is_large = any(p.dim() == 2 and p.numel() >= SMALLEST_FACTORED for p in model.parameters())
    is_worth_it = is_large and (not is_small_image or runs_only_known_code(model))
    if has_maps or is_worth_it or has_large_kernels(model):
        return FactoredAutograd(model, plain, has_maps=has_maps)
    return None


def _may_skip_autograd(model: nn.Module, augment: Augment) -> bool:
    trains_whole = all(parameter.requires_grad for parameter in model.parameters())
    return trains_whole and augment in (None, crop_and_flip) and runs_only_known_code(model)


def _split_graph(traced: fx.GraphModule, head: set[int]) -> SplitModel:
    """Put every node that depends on the head in the tail, and all the others in the base."""
    parameters = dict(traced.named_parameters(remove_duplicate=False))

    def uses_head(node: fx.Node) -> bool:
        if node.op == "call_module":
            return any(id(p) in head for p in traced.get_submodule(str(node.target)).parameters())
        return node.op == "output" or (
            node.op == "get_attr" and id(parameters.get(str(node.target))) in head
        )

    after: dict[fx.Node, None] = {}
    for node in traced.graph.nodes:
        if uses_head(node) or any(source in after for source in node.all_input_nodes):
            after[node] = None
    before = [node for node in traced.graph.nodes if node not in after]
    border = [node for node in before if any(user in after for user in node.users)]

    base = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in before:
        copies[node] = base.node_copy(node, copies.__getitem__)
    base.output(tuple(copies[node] for node in border))

    tail = fx.Graph()
    copies = {node: tail.placeholder(f"feature_{i}") for i, node in enumerate(border)}
    for node in after:
        copies[node] = tail.node_copy(node, copies.__getitem__)
    return SplitModel(fx.GraphModule(traced, base), fx.GraphModule(traced, tail))


def _fit_last_layer(
    optimizer: LocalOptimizer, objective: Objective, samples: list[torch.Tensor], rng: Generator
) -> bool:
    """Train a linear head without autograd, and tell whether that was possible."""
    if not _is_usual_head(optimizer, objective, *samples):
        return False
    train(partial(last_layer_gradients, optimizer.parameters), optimizer, samples, None, rng)
    return True


def _fit_cnn_head(
    optimizer: LocalOptimizer, objective: Objective, samples: list[torch.Tensor], rng: Generator
) -> bool:
    """As `_fit_last_layer`, but in a compiled loop where the optimiser and the plan allow it."""
    from task.training.fast.kernels.linear import fit_last_layer

    plan = optimizer.plan
    is_counted = plan.seconds is None and plan.total_steps(len(samples[0])) is not None
    if type(optimizer) is Sgd and is_counted and _is_usual_head(optimizer, objective, *samples):
        fit_last_layer(optimizer, samples[0], samples[1], rng)
        return True
    return _fit_last_layer(optimizer, objective, samples, rng)


def _is_usual_head(
    optimizer: LocalOptimizer, objective: Objective, y: torch.Tensor, x: torch.Tensor
) -> bool:
    """Tell whether the head is one linear layer that classifies under the default loss."""
    # A score of the user's own is left to run, because it may draw random numbers.
    is_default = objective.loss is cross_entropy and objective.score in (top1_correct, None)
    has_logits = all(parameter.shape[:1] != (1,) for parameter in optimizer.parameters.values())
    return (
        is_default
        and has_logits
        and are_class_labels(y)
        and x.dim() == len(optimizer.parameters) == 2
    )
