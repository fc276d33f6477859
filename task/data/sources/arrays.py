"""Reads samples from a NumPy `.npz` file.

The file holds `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`, under these or other
usual names. The labels, times and groups are read as the columns of a table would be.
"""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.lib.format as npy
import pyarrow as pa

from task.common import DataError, RefusalError, Tensor, Tensors, column_key, list_few, log
from task.common.lazy import Inputs
from task.data.schema.data_summary import ColumnSummary, DataSummary
from task.data.schema.spec import DataSpec
from task.data.sources.files import LONG_READ_BYTES, check_fits_in_memory
from task.data.sources.groups import copies_of_arrays
from task.data.sources.images.loaders import convert_pixels
from task.data.sources.options import ReadOptions
from task.data.sources.samples import NO_ROWS, Samples, require_input_kind
from task.data.sources.tables.formats.cells import MAX_COLUMNS
from task.data.sources.tables.group_columns import read_groups_and_times
from task.data.sources.tables.label_columns import read_targets
from task.data.sources.tables.table_file import TableFile, TableRows
from task.data.sources.tables.table_samples import TableSamples
from task.data.sources.targets import ClassTargets, Labels, Targets

_INPUTS = ("x", "inputs", "images", "features", "data", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_EVENTS = ("event", "events", "status")


class ArraySamples(Samples):
    """An array of inputs: a table if it has up to two axes, images if it is bytes, or else numbers.

    A model that takes ids gets whole numbers from 0 up as they are, whatever their shape.
    """

    def __init__(
        self, origin: str, inputs: Tensor, targets: Targets, table: TableSamples | None, fewest: int
    ) -> None:
        super().__init__(targets, None, fewest)
        self._origin = origin
        self._table = table
        self._stored = inputs[:, np.newaxis] if inputs.ndim == 1 else inputs
        if inputs.ndim == 3 and (inputs.dtype == np.uint8 or inputs.shape[1] == inputs.shape[2]):
            inputs = inputs[:, np.newaxis]
        elif inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
            inputs = inputs.transpose(0, 3, 1, 2)
        self._inputs = inputs
        has_channels = inputs.ndim == 4 and inputs.shape[1] in (1, 3)
        self._are_images = inputs.dtype == np.uint8 and has_channels

    def describe_rows(self) -> list[str]:
        return self._table.describe_rows() if self._table else super().describe_rows()

    def summarise(self, train_rows: Tensor, test_rows: Tensor = NO_ROWS) -> DataSummary:
        fields = self._summarise_targets(train_rows)
        if not self._are_images and self._could_be_ids():
            fields["id_shape"] = self._stored.shape[1:]
        if self._table:
            return self._table.summarise(train_rows, test_rows).model_copy(update=fields)
        shape = self._inputs.shape[1:]
        return DataSummary(kind="images" if self._are_images else "arrays", shape=shape, **fields)

    def columns_of(self, parts: Sequence[Tensor]) -> list[tuple[ColumnSummary, ...]]:
        return self._table.columns_of(parts) if self._table else super().columns_of(parts)

    def encode(self, spec: DataSpec) -> Inputs:
        if spec.kind == "ids":
            if not self._could_be_ids():
                raise RefusalError("the model takes ids, which are whole numbers from 0 up")
            log.info("%s: the inputs are ids, and reach the model as they are.", self._origin)
            return self._cast(self._stored, np.int64, spec)
        if self._table:
            encoded = self._table.encode(spec)
            log.info("%s: the inputs are a table, and each column is standardised.", self._origin)
            return encoded
        if self._are_images:
            require_input_kind(spec, "images", "images")
            return convert_pixels(self._inputs, spec)
        require_input_kind(spec, "arrays of numbers", "arrays")
        if self._inputs.dtype != np.float32 or self._inputs is not self._stored:
            message = "%s: the inputs, %s of the shape %s, become unscaled float32 of the shape %s."
            shapes = self._stored.shape[1:], self._inputs.shape[1:]
            log.info(message, self._origin, self._inputs.dtype, *shapes)
        return self._cast(self._inputs, np.float32, spec)

    def _cast(self, inputs: Tensor, dtype: type[np.generic], spec: DataSpec) -> Tensor:
        shape = inputs.shape[1:]
        if shape != spec.input_shape:
            raise RefusalError(f"its samples have the shape {shape}, not {spec.input_shape}")
        check_fits_in_memory(f"Encoding {self._origin}", inputs.size * np.dtype(dtype).itemsize)
        return inputs.astype(dtype, copy=False)

    def _could_be_ids(self) -> bool:
        values = self._stored
        if not (values.min() >= 0 and float(values.max()) < 2**53):
            return False
        blocks = np.array_split(values, values.size // 2**20 + 1)
        return values.dtype.kind != "f" or all((np.rint(part) == part).all() for part in blocks)


class _Part(NamedTuple):
    """The arrays of the training part, or of the test part."""

    inputs: Tensor
    labels: Tensors
    """By their keys in the file."""
    times: Tensor | None
    clients: list[str]
    split_columns: Tensors
    """The arrays that group-column and order-column name."""


def read_npz(path: Path, options: ReadOptions) -> Samples:
    """Read the samples in an `.npz` file."""
    options.refuse_file_settings(path)
    return read_arrays(str(path), _load(path), options)


def read_arrays(origin: str, arrays: Tensors, options: ReadOptions) -> Samples:
    """Read arrays that have an `.npz` file's names, and take them out of `arrays`."""
    train = "train" if _find(arrays, _INPUTS, "train") else ""
    if not _find(arrays, _INPUTS, train):
        needed = "x and y, or x_train, y_train, x_test and y_test"
        raise DataError(f"{origin} has the arrays {list_few(arrays)}. It needs {needed}.")
    tests = [name for name in ("test", "val", "valid") if _find(arrays, _INPUTS, name)]
    parts = [_take_part(origin, arrays, name, options) for name in (train, *tests[:1])]
    if arrays and not options.unlabelled:
        log.warning("%s: these arrays are not used: %s.", origin, list_few(arrays))
    if len({part.inputs.shape[1:] for part in parts}) > 1:
        raise DataError(f"{origin}: the training and the test samples differ in shape.")

    inputs = np.concatenate([part.inputs for part in parts]) if tests else parts[0].inputs
    ends = [len(parts[0].inputs)] if tests else []
    table = _as_table(origin, np.split(inputs, ends), options) if inputs.ndim <= 2 else None
    samples = ArraySamples(
        origin, inputs, _read_targets(origin, parts, options), table, options.fewest_rows
    )
    if tests and not options.unlabelled:
        samples.is_test = np.arange(len(inputs)) >= ends[0]
    if options.client_column:
        samples.owners = Labels.of(client for part in parts for client in part.clients)
    if parts[0].split_columns:
        rows = TableRows([_table_file(origin, part.split_columns) for part in parts])
        samples.groups, samples.times = read_groups_and_times(rows, options)
    if options.finds_copies and not options.unlabelled:
        samples.copies = table.copies if table else copies_of_arrays(inputs)
    return samples


def has_inputs(arrays: Tensors) -> bool:
    """Tell whether any of the arrays has one of the usual names for inputs."""
    return any(_find(arrays, _INPUTS, part) for part in ("", "train"))


def pickle_error(path: Path) -> DataError:
    """Return the error for a file of pickled objects, with the way to convert it."""
    return DataError(
        f"{path} holds pickled objects, and reading those can run code. If you trust the file, "
        "load it yourself and save plain arrays: "
        "np.savez('data.npz', x=np.stack(x).astype('float32'), y=np.asarray(y).astype(str))."
    )


def _load(path: Path) -> Tensors:
    """Load the arrays, after checking the sizes and types that their headers declare."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_fits_in_memory(path, sum(member.file_size for member in archive.infolist()))
            arrays = {}
            for member in [m for m in archive.infolist() if _is_array(path, archive, m)]:
                name = member.filename.removesuffix(".npy")
                if member.file_size > LONG_READ_BYTES:
                    log.info("%s: reading %s, %d MB.", path, name, member.file_size / 1e6)
                with archive.open(member) as file:
                    arrays[name] = np.asarray(npy.read_array(file, allow_pickle=False))
            return arrays
    # zipfile raises RuntimeError for a password or an unknown compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise DataError(f"{path} is not an .npz file that can be read: {error}.") from error


def _is_array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """Tell whether a member is an array. Raise for one that is pickled or cut short."""
    with archive.open(member) as file:
        magic = file.read(npy.MAGIC_LEN)
        if not magic.startswith(npy.MAGIC_PREFIX):
            return False
        is_version_1 = magic == npy.magic(1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise pickle_error(path)
    declared = math.prod(shape) * max(dtype.itemsize, 1)
    if declared > member.file_size:
        raise DataError(
            f"{path}: {member.filename} declares the shape {shape}, which takes {declared:,} "
            f"bytes, but it holds {member.file_size:,}. The file is damaged: save it again."
        )
    return True


def _find(arrays: Tensors, names: Sequence[str], part: str) -> str:
    """Return the key of the array that has the first of `names`, in any case, or else ""."""
    if part:
        names = [form for name in names for form in (f"{name}_{part}", f"{part}_{name}")]
    return next((k for name in names for k in arrays if column_key(k) == column_key(name)), "")


def _take_part(origin: str, arrays: Tensors, part: str, options: ReadOptions) -> _Part:
    """Remove the arrays of one part, such as "train", from `arrays`, and return them."""
    name = _find(arrays, _INPUTS, part)
    inputs = arrays.pop(name)
    if inputs.dtype.kind not in "biuf" or inputs.ndim == 0 or not inputs.size:
        raise DataError(f"{origin}: {name} must hold numbers, with one row per sample.")
    rows = len(inputs)
    # A table's numbers are checked by column, and may be missing.
    if inputs.ndim > 2 and inputs.dtype.kind == "f":
        axes = tuple(range(1, inputs.ndim))
        is_finite = np.maximum(inputs.max(axes), -inputs.min(axes)).astype(np.float64) < 1e38
        if not is_finite.all():
            row = is_finite.argmin()
            raise DataError(f"{origin}: {name}[{row}] holds a number that is not finite.")

    def take(names: Sequence[str], *, may_be_matrix: bool = False) -> tuple[str, Tensor]:
        key = _find(arrays, names, part)
        if not key:
            lacking = f"no {names[0]} to go with it, among {list_few(arrays)}"
            raise DataError(f"{origin} has {name}, but {lacking}.")
        values = arrays.pop(key)
        if values.shape in ((rows,), (rows, 1)):
            return key, values.ravel()
        is_matrix = values.ndim == 2 and len(values) == rows and values.size
        if not (may_be_matrix and is_matrix and np.isin(values, (0, 1)).all()):
            problem = f"{key} has the shape {values.shape}, but {name} has {rows} rows"
            raise DataError(f"{origin}: {problem}. Each needs one value, or a row of 0s and 1s.")
        return key, values

    labels, times, clients = {}, None, []
    if not options.unlabelled:
        if options.label_columns and not _find(arrays, [options.label_column or ""], part):
            labels = {column: take([column])[1] for column in options.label_columns}
        else:
            usual = _LABELS + _EVENTS if options.time_column else _LABELS
            names = [options.label_column] if options.label_column else usual
            labels = dict([take(names, may_be_matrix=True)])
        times = take([options.time_column])[1] if options.time_column else None
    if options.client_column:
        key, owners = take([options.client_column], may_be_matrix=True)
        if not _is_one_hot(owners) and (owners.ndim > 1 or _is_fraction(owners).any()):
            raise DataError(f"{origin}: {key} must hold a name or a whole number for each sample.")
        clients = (owners.argmax(axis=1) if owners.ndim > 1 else owners).astype(str).tolist()
    columns = filter(None, dict.fromkeys((options.group_column, options.order_column)))
    return _Part(inputs, labels, times, clients, {n: take([n])[1].astype(str) for n in columns})


def _as_table(origin: str, parts: Sequence[Tensor], options: ReadOptions) -> TableSamples:
    """Return inputs of one or two axes as a table of the numeric columns x0000, x0001 and so on."""
    width = parts[0][0].size
    if width >= MAX_COLUMNS:
        raise DataError(f"{origin} has {width} columns, and the limit is {MAX_COLUMNS - 1}.")
    check_fits_in_memory(f"Reading {origin} as a table", 8 * sum(part.size for part in parts))
    names = [f"x{i:04d}" for i in range(width)]
    files = []
    for part in parts:
        columns = (column.astype(np.float64) for column in part.reshape(len(part), -1).T)
        files.append(_table_file(origin, dict(zip(names, columns, strict=True))))
    kinds = dict.fromkeys(names, "numeric") | options.kinds
    changes: dict[str, object] = {"unlabelled": True, "kinds": kinds}
    changes |= dict.fromkeys(("client_column", "group_column", "order_column"))
    return TableSamples(files, options.model_copy(update=changes), positional=True)


def _read_targets(origin: str, parts: Sequence[_Part], options: ReadOptions) -> Targets:
    """Read the labels and times. A matrix of 0s and 1s is multi-label, unless it is one-hot."""
    if options.unlabelled:
        return ClassTargets.unknown(sum(len(part.inputs) for part in parts))
    found = [(key, values) for part in parts for key, values in part.labels.items()]
    objective = "survival" if options.time_column else options.objective
    are_one_hot = objective in (None, "classes") and all(_is_one_hot(v) for _, v in found)
    for key, values in found:
        if objective in (None, "classes") and _is_fraction(values).any() and not options.label_map:
            row = _is_fraction(values).argmax()
            problem = f"{origin}: {key}[{row}] is {values[row]}, which is no class"
            if objective or not np.isfinite(values[row]):
                raise DataError(f"{problem}.")
            log.info("%s, so the objective is regression.", problem)
            objective = "regression"

    files = []
    for part in parts:
        columns, (values, *others) = part.labels, part.labels.values()
        if values.ndim == 2 and not are_one_hot:
            columns = {str(i): column for i, column in enumerate(values.T)}
        elif not others:
            columns = {"label": values.argmax(axis=1) if are_one_hot else values}
        names = tuple(columns)
        if part.times is not None:
            columns = {**columns, "time": part.times}
        texts = pa.table({name: _as_texts(column) for name, column in columns.items()})
        files.append(TableFile.of_arrow(origin, texts, ReadOptions(decimal="point")))
    if len({tuple(file.columns) for file in files}) > 1:
        raise DataError(f"{origin}: the training and the test labels differ in shape.")
    changes = {
        "label_column": None,
        "label_columns": names,
        "objective": objective,
        "time_column": "time" if options.time_column else None,
    }
    options = options.model_copy(update=changes)
    return read_targets(TableRows(files), options, may_be_rare=parts[0].inputs.ndim > 2)


def _as_texts(column: Tensor) -> pa.Array:
    """Return a column as text. Arrow spells integers as NumPy does, and many times faster."""
    if column.dtype.kind in "iu" and column.dtype.isnative:  # Arrow refuses another byte order.
        return pa.array(column).cast(pa.string())
    return pa.array(column.astype(str))


def _table_file(origin: str, columns: Tensors) -> TableFile:
    return TableFile.of_arrow(origin, pa.table(columns), ReadOptions())


def _is_one_hot(values: Tensor) -> bool:
    return values.ndim == 2 and bool((values.sum(axis=1) == 1).all())


def _is_fraction(values: Tensor) -> Tensor:
    """Mark the values that are floats but no whole numbers."""
    if values.dtype.kind != "f":
        return np.zeros(len(values), bool)
    return np.asarray((np.rint(values) != values) | np.isinf(values))
