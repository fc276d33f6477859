"""Make transformers' models take one tensor and return one.

They replace `forward` on the model itself, so that its modules keep the library's names.
"""

from typing import Any

import torch

from task.data.subwords import PADDING

_SHORTEST_SHARE = 0.7


def on_images(model: Any, pixels: torch.Tensor) -> Any:
    return type(model).forward(model, pixel_values=pixels).logits


def on_tokens(model: Any, ids: torch.Tensor) -> Any:
    if torch.compiler.is_exporting():  # An exported graph's shapes cannot depend on values.
        return _with_mask(model, ids)
    if not ids.is_cpu:
        return _with_mask(model, _trimmed(ids))
    lengths, order = (ids != PADDING).sum(1).sort(descending=True, stable=True)
    # A CPU pays for every padded token, so texts of like length run together.
    outputs, start = [], 0
    while start < len(ids):
        longest = int(lengths[start])
        end = int((lengths >= _SHORTEST_SHARE * longest).sum())
        outputs.append(_with_mask(model, _trimmed(ids[order[start:end]])))
        start = end
    return torch.cat(outputs)[order.argsort()]


def _trimmed(ids: torch.Tensor) -> torch.Tensor:
    """Drop the padding that all the texts have, on whichever side it is."""
    return ids[:, (ids != PADDING).any(0)]


def _with_mask(model: Any, ids: torch.Tensor) -> Any:
    is_padding = ids == PADDING
    padded = ids.masked_fill(is_padding, model.config.pad_token_id)
    return type(model).forward(model, input_ids=padded, attention_mask=(~is_padding).long()).logits
