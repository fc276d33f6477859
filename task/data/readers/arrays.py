"""Samples in a NumPy `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import numpy.lib.format as npy
import pyarrow as pa
from PIL import Image

from task.common.errors import DataError, RefusalError
from task.common.log import log
from task.common.names import list_few
from task.common.storage import Tensor, Tensors
from task.data.agreement import Summary
from task.data.readers.images import to_pixels, with_range
from task.data.readers.table import Table
from task.data.readers.table_file import MAX_COLUMNS, TableFile
from task.data.samples import Labels, ReadOptions, Samples, check_fits_in_memory, expect_kind
from task.data.spec import DataSpec

_INPUTS = ("x", "inputs", "images", "features", "data", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")


class Arrays(Samples):
    """Images if they are bytes, and otherwise numbers that reach the model as they are."""

    def __init__(self, inputs: Tensor, labels: Labels, is_test: Tensor | None) -> None:
        if inputs.ndim == 3 and (inputs.dtype == np.uint8 or inputs.shape[1] == inputs.shape[2]):
            inputs = inputs[:, np.newaxis]
        elif inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
            inputs = inputs.transpose(0, 3, 1, 2)
        self._inputs, self.labels, self.is_test = inputs, labels, is_test
        self._are_images = (
            inputs.dtype == np.uint8 and inputs.ndim == 4 and inputs.shape[1] in (1, 3)
        )

    def summarise(self, train_rows: Tensor) -> Summary:
        shape = self._inputs.shape[1:]
        return Summary(
            kind="images" if self._are_images else "arrays", classes=self.labels.names, shape=shape
        )

    def encode(self, spec: DataSpec) -> Tensor:
        shape = self._inputs.shape[1:]
        if not self._are_images:
            expect_kind(spec, "arrays of numbers", "arrays")
            if shape != spec.input_shape:
                raise RefusalError(f"its samples have the shape {shape}, not {spec.input_shape}")
            return self._inputs.astype(np.float32)
        expect_kind(spec, "images", "images")
        if shape == spec.input_shape:
            return with_range(self._inputs, spec)
        log.info("The images are converted from the shape %s to %s.", shape, spec.input_shape)
        images = (
            Image.fromarray(p[0] if len(p) == 1 else p.transpose(1, 2, 0)) for p in self._inputs
        )
        return with_range(np.stack([to_pixels(image, spec.input_shape) for image in images]), spec)


def read_npz(path: Path, options: ReadOptions) -> Samples:
    arrays = _load(path)
    train = "train" if _find(arrays, _INPUTS, "train") else ""
    if not _find(arrays, _INPUTS, train):
        raise DataError(
            f"{path} has the arrays {list_few(arrays)}. It needs x and y, or x_train, y_train, "
            "x_test and y_test."
        )
    tests = [split for split in ("test", "val", "valid") if _find(arrays, _INPUTS, split)]
    present = [_take_split(path, arrays, split, options) for split in (train, *tests[:1])]
    if arrays and not options.unlabelled:
        log.warning("%s: these arrays are not used: %s.", path, list_few(arrays))
    if len({inputs.shape[1:] for inputs, _, _ in present}) > 1:
        raise DataError(f"{path}: the training and the test samples differ in shape.")

    samples: Samples
    if present[0][0].ndim <= 2:
        files = [_as_table(path, inputs, labels) for inputs, labels, _ in present]
        kinds = dict.fromkeys(files[0].columns.keys() - {"label"}, "numeric") | options.kinds
        own = {"label_column": "label", "client_column": None, "kinds": kinds}
        samples = Table(files, options.model_copy(update=own), positional=True)
    else:
        inputs = np.concatenate([inputs for inputs, _, _ in present])
        is_test = np.arange(len(inputs)) >= len(present[0][0]) if len(present) > 1 else None
        samples = Arrays(
            inputs, Labels.of([text for _, texts, _ in present for text in texts]), is_test
        )
    if options.client_column:
        samples.owners = Labels.of([text for _, _, texts in present for text in texts])
    return samples


def _take_split(
    path: Path, arrays: Tensors, split: str, options: ReadOptions
) -> tuple[Tensor, list[str], list[str]]:
    """Remove one split's inputs, labels and clients from `arrays`, and return them."""
    name = _find(arrays, _INPUTS, split) or ""
    inputs = arrays.pop(name)
    if inputs.dtype.kind not in "biuf" or inputs.ndim == 0 or not inputs.size:
        raise DataError(f"{path}: {name} must hold numbers, with one row per sample.")
    if inputs.ndim > 2 and len(
        faults := np.flatnonzero(~(np.abs(inputs) < 1e38).reshape(len(inputs), -1).all(axis=1))
    ):
        raise DataError(f"{path}: {name}[{faults[0]}] holds a number that is not finite.")

    def texts(names: tuple[str, ...]) -> list[str]:
        key = _find(arrays, names, split)
        if key is None:
            raise DataError(
                f"{path} has {name}, but no {names[0]} to go with it, among {list_few(arrays)}."
            )
        values = arrays.pop(key)
        if (
            values.ndim == 2
            and values.shape[1] > 1
            and np.isin(values, (0, 1)).all()
            and (values.sum(axis=1) == 1).all()
        ):
            values = values.argmax(axis=1)
        if values.shape not in ((len(inputs),), (len(inputs), 1)):
            raise DataError(
                f"{path}: {key} has the shape {values.shape}, but {name} has {len(inputs)} rows."
            )
        if values.dtype.kind == "f" and len(odd := np.flatnonzero(~(values.ravel() % 1 == 0))):
            raise DataError(
                f"{path}: {key}[{odd[0]}] is {values.ravel()[odd[0]]}, which is no class."
            )
        return [str(value) for value in values.ravel().astype(str)]

    named = (options.label_column.replace(" ", "_"),) if options.label_column else _LABELS
    labels = [""] * len(inputs) if options.unlabelled else texts(named)
    return (
        inputs,
        labels,
        texts((options.client_column.replace(" ", "_"),)) if options.client_column else [],
    )


def _find(arrays: Tensors, names: tuple[str, ...], split: str) -> str | None:
    forms = [
        form
        for name in names
        for form in ([f"{name}_{split}", f"{split}_{name}"] if split else [name])
    ]
    return next((key for form in forms for key in arrays if key.lower() == form), None)


def _as_table(path: Path, inputs: Tensor, labels: list[str]) -> TableFile:
    columns = inputs.reshape(len(inputs), -1).T
    if len(columns) >= MAX_COLUMNS:
        raise DataError(f"{path} has {len(columns)} columns, and the limit is {MAX_COLUMNS - 1}.")
    named = {f"x{i:04d}": pa.array(column.astype(np.float64)) for i, column in enumerate(columns)}
    return TableFile.of_arrow(
        str(path), pa.table({**named, "label": pa.array(labels)}), ReadOptions()
    )


def _load(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            check_fits_in_memory(path, size, "Use a part of it.")
            if any(_holds_objects(archive, name) for name in archive.namelist()):
                raise pickled(path)
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise DataError(f"{path} is not an .npz file that can be read: {error}.") from error


def _holds_objects(archive: zipfile.ZipFile, name: str) -> bool:
    with archive.open(name) as file:
        magic = file.read(npy.MAGIC_LEN)
        if not magic.startswith(npy.MAGIC_PREFIX):
            return False
        is_version_1 = magic == npy.magic(1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        _, _, dtype = read_header(file)
        return dtype.hasobject


def pickled(path: Path) -> DataError:
    return DataError(
        f"{path} holds pickled objects, and reading those can run code. If you trust the file, "
        "load it yourself and save plain arrays: "
        "np.savez('data.npz', x=np.stack(x).astype('float32'), y=np.asarray(y).astype(str))."
    )
