"""The settings that hold paths."""

import os
from collections.abc import Mapping
from pathlib import Path

from task.common.plugins import file_of, with_place
from task.data.named.catalog import DATASETS, HUB_PREFIX

CODE_SETTINGS = ("model", "algorithm", "task")
BUILT_IN_MODELS = ("auto", "linear", "mlp", "cnn", "resnet18", "vgg11", "fasttext")


def is_path(dataset: str, base: Path = Path()) -> bool:
    """Tell a path from a name, also from a mistyped one."""
    if dataset in DATASETS or dataset.startswith(HUB_PREFIX):
        return False
    return "/" in dataset or "." in dataset or (bool(dataset) and (base / dataset).exists())


def resolve_paths(values: Mapping[str, object], base: Path = Path()) -> dict[str, object]:
    """Make every path absolute. The ServerApp has another working directory, and another home."""

    def absolute(path: str | Path) -> str:
        return str((base / os.path.expanduser(path)).resolve())

    result = dict(values)
    for name, value in values.items():
        text = str(value)
        file = file_of(text) if name in CODE_SETTINGS else None
        is_file = name in ("data-dir", "init-weights", "public-data") and text not in ("", "auto")
        is_folder = name == "model" and text not in BUILT_IN_MODELS and is_path(text, base)
        if file:
            result[name] = with_place(text, absolute(file))
        elif (
            is_file
            or (is_folder and ":" not in text)
            or (name == "dataset" and is_path(text, base))
        ):
            result[name] = absolute(text)
    return result
