"""The targets of an `.npz` file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from task.common import DataError, Tensor, Tensors, log
from task.data.readers.label_columns import read_targets
from task.data.readers.rows import Rows
from task.data.readers.table_file import TableFile
from task.data.readers.targets import Targets
from task.data.samples import ReadOptions


class Split(NamedTuple):
    inputs: Tensor
    labels: Tensors
    """By their keys in the file."""
    times: Tensor | None
    clients: list[str]
    ties: Tensors
    """The arrays that group-column and order-column name."""


def npz_targets(path: Path, splits: Sequence[Split], options: ReadOptions) -> Targets:
    """Read the labels and the times as the columns of a table."""
    found = [(key, values) for split in splits for key, values in split.labels.items()]
    objective = "survival" if options.time_column else options.objective
    are_classes = objective in (None, "classes") and all(is_one_hot(v) for _, v in found)
    for key, values in found:
        if objective in (None, "classes") and fractions(values).any() and not options.label_map:
            row = fractions(values).argmax()
            problem = f"{path}: {key}[{row}] is {values[row]}, which is no class"
            if objective or not np.isfinite(values[row]):
                raise DataError(f"{problem}.")
            log.info("%s, so the objective is regression.", problem)
            objective = "regression"

    files = []
    for split in splits:
        columns, (values, *others) = split.labels, split.labels.values()
        if values.ndim == 2 and not are_classes:
            columns = {str(i): column for i, column in enumerate(values.T)}
        elif not others:
            columns = {"label": values.argmax(axis=1) if are_classes else values}
        names = tuple(columns)
        if split.times is not None:
            columns = {**columns, "time": split.times}
        cells = pa.table({name: column.astype(str) for name, column in columns.items()})
        files.append(TableFile.of_arrow(str(path), cells, ReadOptions(decimal="point")))
    if len({tuple(file.columns) for file in files}) > 1:
        raise DataError(f"{path}: the training and the test labels differ in shape.")
    changes: dict[str, object] = {"label_column": None, "label_columns": names}
    changes["objective"] = objective
    changes["time_column"] = "time" if options.time_column else None
    may_be_rare = splits[0].inputs.ndim > 2
    return read_targets(Rows(files), options.model_copy(update=changes), may_be_rare=may_be_rare)


def is_one_hot(values: Tensor) -> bool:
    return values.ndim == 2 and bool((values.sum(axis=1) == 1).all())


def fractions(values: Tensor) -> Tensor:
    if values.dtype.kind != "f":
        return np.zeros(len(values), bool)
    found: Tensor = (np.rint(values) != values) | np.isinf(values)
    return found
