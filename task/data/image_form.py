"""The size and the scale that all sites bring their images to."""

from collections.abc import Sequence
from statistics import multimode
from typing import Any

from task.common import log
from task.data.spec import FrozenModel

LARGEST_AUTO_SIDE = 64


class PixelSummary(FrozenModel):
    """What a site says of its pixels' values. It says nothing of 8-bit images."""

    low: float
    high: float
    has_bytes: bool = False
    """Whether it has 8-bit images too."""


def agree_on_images(
    shapes: Sequence[tuple[int, ...]], pixels: Sequence[PixelSummary | None], side: int | None
) -> dict[str, Any]:
    """Return the fields of the `DataSpec` that fits each site's commonest shape and its pixels."""
    channels = max(shape[0] for shape in shapes)
    size = min(multimode(shape[1:] for shape in shapes))
    shrink = min(1.0, LARGEST_AUTO_SIDE / max(size))
    sides = [side] * 2 if side else [max(round(length * shrink), 1) for length in size]
    return {"input_shape": (channels, *sides), "pixel_max": 255, "pixel_range": _range(pixels)}


def _range(pixels: Sequence[PixelSummary | None]) -> tuple[float, float] | None:
    deep = [summary for summary in pixels if summary]
    if not deep:
        return None
    low, high = min(summary.low for summary in deep), max(summary.high for summary in deep)
    if len(deep) < len(pixels) or any(summary.has_bytes for summary in deep):
        message = "Some images have only 8 bits. Their 0 to 255 counts as the others' %g to %g."
        log.warning(message, low, high)
    return low, high if high > low else low + max(abs(low), 1)
