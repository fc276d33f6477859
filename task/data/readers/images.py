"""Images of any size and mode, as samples of one shape."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from task.common.errors import DataError
from task.common.log import log
from task.common.storage import Tensor
from task.data.agreement import Summary
from task.data.samples import Labels, Samples, check_fits_in_memory, expect_kind
from task.data.spec import DataSpec

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)

Picture = tuple[str, Path | bytes]
"""An image's name for messages, and its file or its encoded bytes."""

_GREY_MODES = ("1", "L", "LA", "I", "F")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")


class Images(Samples):
    def __init__(
        self, pictures: Sequence[Picture], labels: Sequence[str], is_test: Sequence[bool] = ()
    ) -> None:
        self._pictures, self.labels = pictures, Labels.of(labels)
        self.is_test = np.array(is_test) if any(is_test) else None

    def describe_rows(self) -> list[str]:
        return [name for name, _ in self._pictures]

    def summarise(self, train_rows: Tensor) -> Summary:
        sizes, channels = Counter[tuple[int, int]](), 1
        for row in train_rows:
            with _opened(self._pictures[row]) as image:
                turned = "exif" in image.info and image.getexif().get(
                    ExifTags.Base.Orientation
                ) in (5, 6, 7, 8)
                sizes[image.size if turned else (image.height, image.width)] += 1
                channels = channels if image.mode.partition(";")[0] in _GREY_MODES else 3
        size = min(sizes, key=lambda size: (-sizes[size], size))
        return Summary(kind="images", classes=self.labels.names, shape=(channels, *size))

    def encode(self, spec: DataSpec) -> Tensor:
        expect_kind(spec, "images", "images")
        shape = (len(self._pictures), *spec.input_shape)
        check_fits_in_memory(
            f"{shape[0]} images", int(np.prod(shape)), "Choose a smaller image-size."
        )
        pixels, resized = np.empty(shape, np.uint8), 0
        for row, picture in enumerate(self._pictures):
            with _opened(picture) as image:
                resized += sorted(image.size) != sorted(shape[2:])
                pixels[row] = to_pixels(image, spec.input_shape)
        if resized:
            log.info(
                "%d of %d images are resized to %d by %d pixels.",
                resized,
                *shape[:1],
                *shape[:1:-1],
            )
        if 0 < pixels.max() < 32:
            log.warning(
                "The brightest pixel is %d of 255. Scale 16-bit images to their full range.",
                pixels.max(),
            )
        return with_range(pixels, spec)


def with_range(pixels: Tensor, spec: DataSpec) -> Tensor:
    if spec.pixel_max in (None, 255):
        return pixels
    rescaled: Tensor = np.rint(pixels * ((spec.pixel_max or 255) / 255)).astype(np.float32)
    return rescaled


def to_pixels(image: Image.Image, shape: tuple[int, ...]) -> Tensor:
    """Return bytes in the shape (channels, height, width): upright, opaque on white, resized."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def decode(picture: Picture, shape: tuple[int, ...]) -> Tensor:
    with _opened(picture) as image:
        return to_pixels(image, shape)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, content = picture
    source = content if isinstance(content, Path) else io.BytesIO(content)
    try:
        with Image.open(source, formats=_FORMATS) as image:
            if image.mode == "F":
                raise ValueError("its pixels are floating-point numbers, which belong in an .npz")
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"Cannot read {name}: {cause}. Replace the file, or delete it.") from error
