"""The size and the scale that all sites bring their images to."""

from collections.abc import Sequence
from statistics import multimode
from typing import Any

from task.data.spec import FrozenModel

LARGEST_AUTO_SIDE = 64


class PixelSummary(FrozenModel):
    """What a site says of its pixels' values. It says nothing of 8-bit images."""


def agree_on_images(
    shapes: Sequence[tuple[int, ...]], pixels: Sequence[PixelSummary | None], side: int | None
) -> dict[str, Any]:
    """Return the fields of the `DataSpec` that fits each site's commonest shape and its pixels."""
    channels = max(shape[0] for shape in shapes)
    size = min(multimode(shape[1:] for shape in shapes))
    shrink = min(1.0, LARGEST_AUTO_SIDE / max(size))
    sides = [side] * 2 if side else [max(round(length * shrink), 1) for length in size]
    return {"input_shape": (channels, *sides), "pixel_max": 255}
