"""The data sets that have a name."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from task.samples import Dataset, DataSpec
from task.sources.idx import FASHION_MNIST, MNIST


def _digits(_data_dir: Path) -> Dataset:
    from sklearn.datasets import load_digits  # Slow to import.

    digits = load_digits()
    spec = DataSpec(name="digits", input_shape=(1, 8, 8), classes=tuple("0123456789"), pixel_max=16)
    images = digits.images[:, np.newaxis].astype(np.uint8)
    return Dataset(spec, images, digits.target.astype(np.int64))


DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "digits": _digits,
    "mnist": MNIST.load,
    "fashion-mnist": FASHION_MNIST.load,
}
