"""Samples in a NumPy `.npz` file."""

import zipfile
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import numpy.lib.format as npy
import pyarrow as pa

from task.common import DataError, RefusalError, Tensor, Tensors, list_few, log
from task.data.agreement import Summary
from task.data.lazy import Inputs
from task.data.readers.images import convert_pixels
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
        self._inputs = inputs
        self.labels = labels
        self.is_test = is_test
        has_channels = inputs.ndim == 4 and inputs.shape[1] in (1, 3)
        self._are_images = inputs.dtype == np.uint8 and has_channels

    def summarise(self, train_rows: Tensor) -> Summary:
        kind: Literal["images", "arrays"] = "images" if self._are_images else "arrays"
        return Summary(kind=kind, classes=self.labels.names, shape=self._inputs.shape[1:])

    def encode(self, spec: DataSpec) -> Inputs:
        shape = self._inputs.shape[1:]
        if not self._are_images:
            expect_kind(spec, "arrays of numbers", "arrays")
            if shape != spec.input_shape:
                raise RefusalError(f"its samples have the shape {shape}, not {spec.input_shape}")
            return self._inputs.astype(np.float32)
        expect_kind(spec, "images", "images")
        return convert_pixels(self._inputs, spec)


class _Split(NamedTuple):
    inputs: Tensor
    labels: list[str]
    clients: list[str]


def read_npz(path: Path, options: ReadOptions) -> Samples:
    arrays = _load(path)
    train = "train" if _find(arrays, _INPUTS, "train") else ""
    if not _find(arrays, _INPUTS, train):
        needed = "x and y, or x_train, y_train, x_test and y_test"
        raise DataError(f"{path} has the arrays {list_few(arrays)}. It needs {needed}.")
    tests = [name for name in ("test", "val", "valid") if _find(arrays, _INPUTS, name)]
    splits = [_take_split(path, arrays, name, options) for name in (train, *tests[:1])]
    if arrays and not options.unlabelled:
        log.warning("%s: these arrays are not used: %s.", path, list_few(arrays))
    if len({split.inputs.shape[1:] for split in splits}) > 1:
        raise DataError(f"{path}: the training and the test samples differ in shape.")

    samples: Samples
    if splits[0].inputs.ndim <= 2:
        files = [_as_table(path, split) for split in splits]
        kinds = dict.fromkeys(files[0].columns.keys() - {"label"}, "numeric") | options.kinds
        changes = {"label_column": "label", "client_column": None, "kinds": kinds}
        samples = Table(files, options.model_copy(update=changes), positional=True)
    else:
        inputs = np.concatenate([split.inputs for split in splits])
        labels = Labels.of([label for split in splits for label in split.labels])
        is_test = np.arange(len(inputs)) >= len(splits[0].inputs) if tests else None
        samples = Arrays(inputs, labels, is_test)
    if options.client_column:
        samples.owners = Labels.of([client for split in splits for client in split.clients])
    return samples


def _take_split(path: Path, arrays: Tensors, split: str, options: ReadOptions) -> _Split:
    """Remove one split's inputs, labels and clients from `arrays`, and return them."""
    name = _find(arrays, _INPUTS, split)
    inputs = arrays.pop(name)
    if inputs.dtype.kind not in "biuf" or inputs.ndim == 0 or not inputs.size:
        raise DataError(f"{path}: {name} must hold numbers, with one row per sample.")
    rows = len(inputs)
    if inputs.ndim > 2:  # A table's numbers are checked by column, and may be missing.
        is_finite = (np.abs(inputs) < 1e38).reshape(rows, -1).all(axis=1)
        if not is_finite.all():
            row = is_finite.argmin()
            raise DataError(f"{path}: {name}[{row}] holds a number that is not finite.")

    def take_texts(column: str | None) -> list[str]:
        names = (column.replace(" ", "_"),) if column else _LABELS
        key = _find(arrays, names, split)
        if not key:
            lacking = f"no {names[0]} to go with it, among {list_few(arrays)}"
            raise DataError(f"{path} has {name}, but {lacking}.")
        values = arrays.pop(key)
        is_binary = values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all()
        if is_binary and (values.sum(axis=1) == 1).all():  # One-hot.
            values = values.argmax(axis=1)
        shape = values.shape
        if shape not in ((rows,), (rows, 1)):
            raise DataError(f"{path}: {key} has the shape {shape}, but {name} has {rows} rows.")
        values = values.ravel()
        if values.dtype.kind == "f" and (values % 1 != 0).any():
            row = (values % 1 != 0).argmax()
            raise DataError(f"{path}: {key}[{row}] is {values[row]}, which is no class.")
        return [str(value) for value in values.astype(str)]

    labels = [""] * rows if options.unlabelled else take_texts(options.label_column)
    clients = take_texts(options.client_column) if options.client_column else []
    return _Split(inputs, labels, clients)


def _find(arrays: Tensors, names: tuple[str, ...], split: str) -> str:
    """Return the key of the array that has the first of `names`, in any case, or else ""."""
    if split:
        names = tuple(form for name in names for form in (f"{name}_{split}", f"{split}_{name}"))
    return next((key for name in names for key in arrays if key.lower() == name), "")


def _as_table(path: Path, split: _Split) -> TableFile:
    columns = split.inputs.reshape(len(split.inputs), -1).T
    if len(columns) >= MAX_COLUMNS:
        raise DataError(f"{path} has {len(columns)} columns, and the limit is {MAX_COLUMNS - 1}.")
    named = {f"x{i:04d}": column.astype(np.float64) for i, column in enumerate(columns)}
    return TableFile.of_arrow(str(path), pa.table({**named, "label": split.labels}), ReadOptions())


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
