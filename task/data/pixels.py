"""Turns one image of any size and mode into the pixels that a `DataSpec` asks for."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from task.common import DataError, Tensor
from task.data.spec import DataSpec, Resize

Picture = tuple[str, Path | bytes]
"""An image's name for messages, and its file or its encoded bytes."""

MAX_PIXELS = 89_478_485  # Where Pillow begins to warn.

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_TOO_LARGE = (Image.DecompressionBombError, Image.DecompressionBombWarning)


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
    """Turn whatever fault is found while the image is open into an error that names it."""
    name, content = picture
    source = content if isinstance(content, Path) else io.BytesIO(content)
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(source, formats=_FORMATS)
        with image:
            yield image
    except _TOO_LARGE as error:
        cause = f"it has more than {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles"
        raise DataError(f"Cannot read {name}: {cause}.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "it is no image" if isinstance(error, UnidentifiedImageError) else str(error)
        raise DataError(f"Cannot read {name}: {cause}. Replace the file, or delete it.") from error


def decode(picture: Picture, shape: tuple[int, ...]) -> Tensor:
    with opened(picture) as image:
        return _to_bytes(ImageOps.exif_transpose(image), shape, None)


def is_deep(image: Image.Image) -> bool:
    """Tell whether a pixel has more than 8 bits. Pillow keeps those only for grey images."""
    return image.mode.startswith(("I", "F"))


def deep_values(image: Image.Image) -> Tensor:
    values = np.asarray(image, np.float64)
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are not finite")
    return values


def blank_pixels(count: int, spec: DataSpec) -> Tensor:
    """Return room for what `to_pixels` gives."""
    return np.empty((count, *spec.input_shape), np.float32 if spec.pixel_range else np.uint8)


def to_pixels(image: Image.Image, spec: DataSpec) -> Tensor:
    """Return values from 0 to 255 in the shape (channels, height, width), upright and resized."""
    ImageOps.exif_transpose(image, in_place=True)
    if not (spec.pixel_range and is_deep(image)):
        return _to_bytes(image, spec.input_shape, spec.resize)
    low, high = spec.pixel_range
    plane = (deep_values(image).clip(low, high) - low) / (high - low) * 255
    return array_to_pixels(plane[np.newaxis].astype(np.float32), spec)


def array_to_pixels(planes: Tensor, spec: DataSpec) -> Tensor:
    """Do the same for values from 0 to 255 in the shape (channels, height, width)."""
    shape = spec.input_shape
    if planes.dtype == np.uint8:
        channels_last = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
        return _to_bytes(Image.fromarray(channels_last), shape, spec.resize)
    if len(planes) > shape[0]:
        planes = np.average(planes, axis=0, weights=(299, 587, 114), keepdims=True)  # As Pillow.
    fitted = [_fit(Image.fromarray(p.astype(np.float32)), shape, spec.resize) for p in planes]
    return np.broadcast_to(np.array(fitted).clip(0, 255), shape)


def _to_bytes(image: Image.Image, shape: tuple[int, ...], resize: Resize | None) -> Tensor:
    channels, height, width = shape
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, but the model takes 8-bit images")
    if is_deep(image):  # 16 bits, which `convert` would clip and not scale.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = _fit(image.convert("L" if channels == 1 else "RGB"), shape, resize)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _fit(image: Image.Image, shape: tuple[int, ...], resize: Resize | None) -> Image.Image:
    _, height, width = shape
    if resize is None:
        fits = image.size == (width, height)
        return image if fits else image.resize((width, height), Image.Resampling.BILINEAR)
    shorter = min(image.size)
    wide, high = (resize.side * (shorter if resize.squash else n) // shorter for n in image.size)
    if wide * high > MAX_PIXELS:
        raise ValueError(f"at {image.width} by {image.height} pixels, it is too narrow to scale")
    image = image.resize((wide, high), Image.Resampling[resize.interpolation.upper()])
    left, top = _margin(wide - width, resize), _margin(high - height, resize)
    return image.crop((left, top, left + width, top + height))


def _margin(excess: int, resize: Resize) -> int:
    """An image that is too small has a negative margin, which Pillow fills with black."""
    if resize.round_down:
        return excess // 2
    return round(excess / 2) if excess > 0 else int(excess / 2)
