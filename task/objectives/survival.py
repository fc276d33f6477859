"""Survival, with Cox's model: the model's one output is the log of the relative hazard.

A target is a time, or its rank, and then 1 for an event or 0 if the sample is censored.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from task.metrics.survival import Concordance

if TYPE_CHECKING:
    import torch

# The score compares every pair, so it takes a larger batch in parts.
_MOST_COMPARED = 1024


def cox_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the negative partial log-likelihood within the batch, divided by the batch's size.

    That is the sum over events i of log(sum of exp(r_j) over t_j >= t_i) - r_i, where r are the
    outputs and t the times. Samples with one time share their risk set, which is Breslow's method.
    """
    import torch

    risks, times, events = _columns(outputs, targets)
    latest_first, order = (-times).sort(stable=True)
    # A shift changes nothing, and keeps the digits that a large offset would take.
    risks = (risks - risks.detach().max())[order]
    last_of_tie = torch.searchsorted(latest_first, latest_first, right=True) - 1
    at_risk = risks.logcumsumexp(dim=0)[last_of_tie]
    return ((at_risk - risks) * events[order]).mean()


def concordance(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Give every sample the batch's C-index, or 0.5 if no two samples can be compared."""
    import torch

    columns = (column.split(_MOST_COMPARED) for column in _columns(outputs.detach(), targets))
    parts = []
    for risks, times, events in zip(*columns, strict=True):
        outlived = (times[:, None] < times) | ((times[:, None] == times) & ~events)
        comparable = events[:, None] & outlived
        wins = (risks[:, None] > risks) + 0.5 * (risks[:, None] == risks)
        parts.append(torch.stack([(wins * comparable).sum(), comparable.sum().float()]))
    concordant, pairs = torch.stack(parts).sum(dim=0).unbind()
    return torch.where(pairs > 0, concordant / pairs, 0.5).expand(targets.shape[0])


def metric(outputs: int, targets: int) -> Concordance | None:
    """Return the metric, if each sample has one output, a time and an event."""
    return Concordance() if (outputs, targets) == (1, 2) else None


def _columns(
    outputs: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    count = targets.shape[0]
    if outputs.shape not in ((count,), (count, 1)) or targets.shape != (count, 2):
        raise ValueError(
            "Survival needs one output for each sample, and a time and an event as its target. "
            f"The outputs have the shape {tuple(outputs.shape)}, and the targets "
            f"{tuple(targets.shape)}."
        )
    return outputs.reshape(count), targets[:, 0], targets[:, 1] != 0
