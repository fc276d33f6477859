"""Splits a model in front of its head, so that a frozen base runs once per sample."""

from collections.abc import Collection

import torch
from torch import fx, nn

from task.training.fast.interface import FastPath, Split

_MAX_FEATURE_BYTES = 1 << 30
_PROBE_ROWS = 3


class CachedFeatures(FastPath):
    """For any model that `torch.fx` can trace, on any device."""

    @torch.no_grad()
    def split(self, model: nn.Module, head: Collection[str], inputs: torch.Tensor) -> Split | None:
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
        except Exception:  # Tracing runs the user's code, which may fail in any way.
            return None
        return split if features and row_per_sample and small and faithful else None

    def _divide(self, model: nn.Module, head: set[int]) -> Split:
        return _split(fx.symbolic_trace(model), head)


def _split(traced: fx.GraphModule, head: set[int]) -> Split:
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
    return Split(fx.GraphModule(traced, base), fx.GraphModule(traced, tail))
