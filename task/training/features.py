"""Cuts a model in front of its head, so that a frozen base runs once per sample."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import fx, nn

_MAX_FEATURE_BYTES = 1 << 30
_PROBE_ROWS = 3


@dataclass(frozen=True)
class Cut:
    """`tail(*base(x))` is `model(x)`, and `base` does not depend on the head."""

    base: Callable[[torch.Tensor], tuple[torch.Tensor, ...]]
    tail: Callable[..., torch.Tensor]

    @torch.no_grad()
    def features(self, inputs: torch.Tensor, batch_size: int) -> list[torch.Tensor]:
        batches = [self.base(batch.clone()) for batch in inputs.split(batch_size)]
        return [torch.cat(parts) for parts in zip(*batches, strict=True)]


@torch.no_grad()
def cut_before(
    model: nn.Module, head: Collection[torch.Tensor], inputs: torch.Tensor
) -> Cut | None:
    """Cut a model that is in eval mode. `None` means that it has to run whole."""
    probe = inputs[:_PROBE_ROWS]
    try:
        cut = _cut(fx.symbolic_trace(model), {id(parameter) for parameter in head})
        features, first = cut.base(probe.clone()), cut.base(probe[:1].clone())
        row_per_sample = all(
            len(many) == len(probe) and one.shape == (1, *many.shape[1:])
            for many, one in zip(features, first, strict=True)
        )
        small = sum(one.nbytes for one in first) * len(inputs) <= _MAX_FEATURE_BYTES
        faithful = torch.equal(cut.tail(*features), model(probe.clone()))
    except Exception:  # Tracing runs the user's code, which may fail in any way.
        return None
    return cut if features and row_per_sample and small and faithful else None


def _cut(traced: fx.GraphModule, head: set[int]) -> Cut:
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

    base, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in before:
        copies[node] = base.node_copy(node, copies.__getitem__)
    base.output(tuple(copies[node] for node in border))

    tail = fx.Graph()
    copies = {node: tail.placeholder(f"feature_{i}") for i, node in enumerate(border)}
    for node in after:
        copies[node] = tail.node_copy(node, copies.__getitem__)
    return Cut(fx.GraphModule(traced, base), fx.GraphModule(traced, tail))
