"""MNIST and Fashion-MNIST, from their four official IDX files."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from task.common.errors import DataError
from task.common.storage import Tensor
from task.data.named.download import fetch
from task.data.samples import Prepared
from task.data.spec import DataSpec

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@dataclass(frozen=True)
class IdxSource:
    name: str
    torchvision_folder: str
    url: str
    md5s: tuple[str, ...]
    classes: tuple[str, ...]

    def load(self, data_dir: Path) -> Prepared:
        """Read the training and the test files as one data set, downloading what is missing."""
        files = {f"{self.url}{name}.gz": md5 for name, md5 in zip(FILES, self.md5s, strict=True)}
        paths = self._find(data_dir) or fetch(self.name, files, data_dir)
        images = []
        labels = []
        for image_path, label_path in (paths[:2], paths[2:]):
            images.append(_read_idx(image_path, dimensions=3))
            labels.append(_read_idx(label_path, dimensions=1))
            if len(images[-1]) != len(labels[-1]) or images[-1].shape[1:] != images[0].shape[1:]:
                raise DataError(f"{image_path} does not go with the files beside it.")
            if labels[-1].max(initial=0) >= len(self.classes):
                raise DataError(f"{label_path} has labels that {self.name} does not have.")
        inputs = np.concatenate(images)[:, np.newaxis]
        shape = inputs.shape[1:]
        spec = DataSpec(name=self.name, input_shape=shape, classes=self.classes, pixel_max=255)
        return Prepared(spec, inputs, np.concatenate(labels), len(labels[0]))

    def _find(self, data_dir: Path) -> list[Path] | None:
        for folder in (data_dir / self.name, data_dir / self.torchvision_folder / "raw", data_dir):
            zipped = [folder / f"{name}.gz" for name in FILES]
            paths = [path if path.is_file() else path.with_suffix("") for path in zipped]
            if all(path.is_file() for path in paths):
                return paths
        return None


def _read_idx(path: Path, dimensions: int) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != bytes([0, 0, 8, dimensions]):
        raise DataError(f"{path} is not an IDX file of {dimensions} dimensions.")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    if len(content) - header != math.prod(shape):
        raise DataError(f"{path} does not have the size that its header gives.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


MNIST = IdxSource(
    name="mnist",
    torchvision_folder="MNIST",
    url="https://ossci-datasets.s3.amazonaws.com/mnist/",
    md5s=(
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    classes=tuple("0123456789"),
)

FASHION_MNIST = IdxSource(
    name="fashion-mnist",
    torchvision_folder="FashionMNIST",
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    md5s=(
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    classes=(
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
)
