"""Random changes to training images."""

import torch
from torch.nn import functional


def crop_and_flip(images: torch.Tensor) -> torch.Tensor:
    """Shift each image by up to an eighth of its side (4 of 32 pixels), and mirror half of them."""
    count, _, height, width = images.shape
    margin, device = max(min(height, width) // 8, 1), images.device
    padded = functional.pad(images, [margin] * 4, value=-1.0)  # Black, once scaled.
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2).contiguous()
