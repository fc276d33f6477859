"""The data sets that have a name. Their readers are imported only when they are used."""

from importlib import import_module
from pathlib import Path

import numpy as np

from task.samples import DataSpec
from task.sources.base import Prepared

_READERS = {
    "mnist": "idx:MNIST",
    "fashion-mnist": "idx:FASHION_MNIST",
    "cifar10": "cifar:CIFAR10",
    "cifar100": "cifar:CIFAR100",
    "tiny-imagenet": "tiny_imagenet:TINY_IMAGENET",
    "ag-news": "ag_news:AG_NEWS",
}
DATASETS = ("digits", *_READERS)
HUB_PREFIX = "hf:"


def load_named(name: str, data_dir: Path) -> Prepared:
    if name == "digits":
        return _digits()
    module, source = _READERS[name].split(":")
    samples: Prepared = getattr(import_module(f"task.sources.{module}"), source).load(data_dir)
    return samples


def _digits() -> Prepared:
    from sklearn.datasets import load_digits

    digits = load_digits()
    spec = DataSpec(name="digits", input_shape=(1, 8, 8), classes=tuple("0123456789"), pixel_max=16)
    return Prepared(spec, digits.images[:, np.newaxis].astype(np.uint8), digits.target, None)
