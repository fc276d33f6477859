"""Matches a model's outputs to its targets, so that neither is ever broadcast."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from task.common import Tensor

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


def finite_table(values: Tensor) -> Tensor | None:
    """Return `values` with a row per sample, or `None` if they are no table of finite numbers."""
    if values.ndim not in (1, 2) or values.dtype.kind not in "biuf" or not values.size:
        return None
    return values.reshape(len(values), -1) if np.isfinite(values).all() else None
