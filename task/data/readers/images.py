"""Images of any size and mode, as samples of one shape."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from statistics import multimode

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from task.common import DataError, Tensor, log
from task.data.agreement import Summary
from task.data.lazy import Inputs
from task.data.samples import Labels, Samples, check_fits_in_memory, expect_kind
from task.data.spec import DataSpec

_JPEG = (".jpg", ".jpeg", ".jfif")
SUFFIXES = (*_JPEG, ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")

Picture = tuple[str, Path | bytes]
"""An image's name for messages, and its file or its encoded bytes."""

_GREY_MODES = ("1", "L", "LA", "I", "F")
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")


class Images(Samples):
    def __init__(
        self, pictures: Sequence[Picture], labels: Sequence[str], is_test: Sequence[bool] = ()
    ) -> None:
        self._pictures = pictures
        self.labels = Labels.of(labels)
        self.is_test = np.array(is_test) if any(is_test) else None

    def describe_rows(self) -> list[str]:
        return [name for name, _ in self._pictures]

    def summarise(self, train_rows: Tensor) -> Summary:
        sizes = []
        channels = 1
        for row in train_rows:
            with _opened(self._pictures[row]) as image:
                exif = image.getexif() if "exif" in image.info else Image.Exif()
                is_sideways = exif.get(ExifTags.Base.Orientation) in _SIDEWAYS
                sizes.append(image.size if is_sideways else (image.height, image.width))
                if image.mode.partition(";")[0] not in _GREY_MODES:
                    channels = 3
        shape = (channels, *min(multimode(sizes)))
        return Summary(kind="images", classes=self.labels.names, shape=shape)

    def encode(self, spec: DataSpec) -> Tensor:
        expect_kind(spec, "images", "images")
        count = len(self._pictures)
        shape = (count, *spec.input_shape)
        check_fits_in_memory(f"{count} images", math.prod(shape), "Choose a smaller image-size.")
        _, height, width = spec.input_shape
        pixels = np.empty(shape, np.uint8)
        resized = 0
        for row, picture in enumerate(self._pictures):
            with _opened(picture) as image:
                resized += image.size not in ((width, height), (height, width))
                pixels[row] = to_pixels(image, spec.input_shape)
        if resized:
            message = "%d of %d images are resized to %d by %d pixels."
            log.info(message, resized, count, width, height)
        if 0 < pixels.max() < 32:
            message = "The brightest pixel is %d of 255. Scale 16-bit images to their full range."
            log.warning(message, pixels.max())
        return with_range(pixels, spec)


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def convert_pixels(images: Tensor, spec: DataSpec) -> Inputs:
    """Bring bytes of the shape (samples, channels, height, width) into the form of `spec`."""
    shape = images.shape[1:]
    if shape == spec.input_shape:
        return with_range(images, spec)
    log.info("The images are converted from the shape %s to %s.", shape, spec.input_shape)
    channels_last = images[:, 0] if shape[0] == 1 else images.transpose(0, 2, 3, 1)
    pixels = [to_pixels(Image.fromarray(image), spec.input_shape) for image in channels_last]
    return with_range(np.stack(pixels), spec)


def with_range(pixels: Tensor, spec: DataSpec) -> Tensor:
    """Scale bytes to the range of pixels that the model was trained on."""
    if spec.pixel_max is None or spec.pixel_max == 255:
        return pixels
    return np.asarray(np.rint(pixels * (spec.pixel_max / 255)), np.float32)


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
