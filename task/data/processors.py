"""Prepares images with transformers' own image processors.

A processor travels as its JSON configuration, so a run and its exports keep theirs wherever the
model's folder is.
"""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from task.common import SettingsError, Tensor
from task.data.model_files import explained, library

_TYPE = "image_processor_type"


def process(planes: Tensor, config: str) -> Tensor:
    """Return the model's input for values from 0 to 255 in the shape (channels, height, width)."""
    batch = processor_from(config)(planes, input_data_format="channels_first", return_tensors="np")
    return np.asarray(batch["pixel_values"][0], np.float32)


@lru_cache(maxsize=2)
def processor_from(config: str) -> Any:
    """Build the processor. `config` may come from a server, or from somebody's exported model."""
    transformers = library("transformers", "hf")
    auto = transformers.models.auto
    classifiers = auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    by_family = auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    # Some processors for other purposes open the files and addresses that their settings name.
    known = {name for family in classifiers for name in by_family.get(family, {}).values()}
    with explained("Cannot build the image processor"):
        settings = json.loads(config)
        if settings[_TYPE] not in known:
            raise SettingsError(f"{settings[_TYPE]!r} is not the processor of an image classifier.")
        return getattr(transformers, settings[_TYPE]).from_dict(settings)


def fitted_processor(folder: Path, channels: int, side: int | None) -> tuple[str, tuple[int, ...]]:
    """Return the configuration of a model's processor, and the shape that it gives every image.

    With `side`, its sizes are scaled so that the result is a square of that side.
    """
    auto = library("transformers", "hf").AutoImageProcessor
    processor = auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    settings = json.loads(processor.to_json_string())
    shapes = _shapes(settings, channels)
    own_side = min(min(shape[1:]) for shape in shapes)
    if side and shapes != {(channels, side, side)}:
        sizes = settings["size"].items()
        settings["size"] = {name: max(length * side // own_side, side) for name, length in sizes}
    side = side or (own_side if len(shapes) > 1 else None)  # A batch has one shape.
    if side and _shapes(settings, channels) != {(channels, side, side)}:
        square = {"height": side, "width": side}
        settings |= {"do_resize": True, "do_center_crop": True, "crop_size": square}
    shape, *others = _shapes(settings, channels)
    if others or len(shape) != 3 or (side and shape[1:] != (side, side)):
        raise SettingsError(f"{settings[_TYPE]} does not bring all images to the size asked for.")
    return json.dumps(settings), shape


def without_resizing(config: str) -> str:
    return json.dumps(json.loads(config) | {"do_resize": False, "do_center_crop": False})


def _shapes(settings: dict[str, Any], channels: int) -> set[tuple[int, ...]]:
    """Try the processor on a wide and on a tall image."""
    images = (np.zeros((channels, *size), np.uint8) for size in ((48, 80), (90, 60)))
    return {process(image, json.dumps(settings)).shape for image in images}
