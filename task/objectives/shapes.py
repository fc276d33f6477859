"""Matches a model's outputs to its targets, so that neither is ever broadcast."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def paired(outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both as floats with a row per sample. A second axis of length 1 may be left out."""
    given, wanted = (t.squeeze(1).shape if t.dim() > 1 else t.shape for t in (outputs, targets))
    if given != wanted:
        raise ValueError(
            f"The model's outputs have the shape {tuple(outputs.shape)}, but the targets have "
            f"{tuple(targets.shape)}. The model must give one output for each target."
        )
    count = outputs.shape[0]
    return outputs.reshape(count, -1), targets.reshape(count, -1).to(outputs.dtype)
