"""fastText, whose step is so small that autograd's bookkeeping would take most of its time."""

from collections import OrderedDict
from typing import cast

import numpy as np
import torch
from torch import nn

from task.gradients import Derivatives, Gradient, Rows, cross_entropy_and_gradient
from task.tokens import VOCABULARY

_WIDTH = 32


def build_fasttext(num_classes: int) -> nn.Module:
    """The mean of the real tokens' embeddings, and two linear layers."""
    # Sparse gradients let a step touch only the rows of its own words.
    embedding = nn.EmbeddingBag(VOCABULARY, _WIDTH, mode="mean", padding_idx=0, sparse=True)
    with torch.no_grad():
        embedding.weight.mul_(0.3)  # At torch's own scale, it learns half as fast.
    fc1, fc = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, num_classes)
    return nn.Sequential(OrderedDict(embedding=embedding, fc1=fc1, fc=fc))


def is_fasttext(model: nn.Module) -> bool:
    if type(model) is not nn.Sequential:
        return False
    if [type(layer) for layer in model] != [nn.EmbeddingBag, nn.Linear, nn.Linear]:
        return False
    bag = cast(nn.EmbeddingBag, model[0])
    options = bag.mode, bag.padding_idx, bag.max_norm, bag.scale_grad_by_freq
    trained = sum(parameter.requires_grad for parameter in model.parameters())
    return options == ("mean", 0, None, False) and trained == 5


class FastTextByHand:
    """The mean cross-entropy and its gradients, in NumPy on the weights of a model on the CPU."""

    def __init__(self, model: nn.Module) -> None:
        self._names = [name for name, _ in model.named_parameters()]
        self._weights = [parameter.detach().numpy() for parameter in model.parameters()]

    @np.errstate(all="ignore")  # Divergence is reported from the loss.
    def __call__(self, labels: torch.Tensor, tokens: torch.Tensor) -> Derivatives:
        table, w1, b1, w2, b2 = self._weights
        ids = tokens.numpy()
        real = ids != 0
        counts, rows = np.count_nonzero(real, axis=1), ids[real]
        share = (1 / np.maximum(counts, 1)).astype(table.dtype)[:, None]

        mean, has_words = np.zeros((len(ids), table.shape[1]), table.dtype), counts > 0
        starts = (counts.cumsum() - counts)[has_words]
        mean[has_words] = np.add.reduceat(table.take(rows, axis=0), starts)
        mean *= share
        hidden = mean @ w1.T + b1
        logits = hidden @ w2.T + b2

        loss, of_logits = cross_entropy_and_gradient(logits, labels.numpy())
        of_hidden = of_logits @ w2
        of_rows = (of_hidden @ w1 * share).repeat(counts, axis=0)

        dense = of_hidden.T @ mean, of_hidden.sum(0), of_logits.T @ hidden, of_logits.sum(0)
        gradients: list[Gradient] = [
            Rows(torch.from_numpy(rows), torch.from_numpy(of_rows), table.shape),
            *map(torch.from_numpy, dense),
        ]
        named = dict(zip(self._names, gradients, strict=True))
        return torch.from_numpy(logits), loss, named
