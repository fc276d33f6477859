"""Hugging Face data sets, through Flower Datasets."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import DataError, Tensor, column_key, list_few, log
from task.data.named.catalog import HUB_PREFIX
from task.data.readers.header import target_columns
from task.data.readers.images import Images
from task.data.readers.table import Table
from task.data.readers.table_file import TableFile
from task.data.readers.with_targets import WithTargets
from task.data.samples import ReadOptions, Samples

_TEST_SPLITS = ("test", "validation", "valid", "val", "dev")


def read_hub(location: str, options: ReadOptions) -> Samples:
    """Read `hf:NAME` or `hf:NAME:CONFIGURATION`."""
    options.refuse_idle(location, "sheet", "column_names")
    splits = _splits(location)
    _, train = next(splits)
    classes = [name for name, kind in train.features.items() if _is(kind, "ClassLabel")]
    pictured = [name for name, kind in train.features.items() if _is(kind, "Image")]
    if len(pictured) > 1:
        raise DataError(f"{location} has several columns of images: {list_few(pictured)}.")
    if len(classes) == 1 and not options.label_column:
        options = options.model_copy(update={"label_column": column_key(classes[0])})
    targets = target_columns(options, set(map(column_key, train.features)))
    labels = [name for name in train.features if column_key(name) in targets]

    tables = {"train": _as_table(train)}
    for name, split in splits:
        table = _as_table(split)
        if len(table) and not any(_is_hidden(label, table, tables["train"]) for label in labels):
            log.info("%s: the split %s is the test set.", location, name)
            tables[name] = table
            break
        log.info("%s: the split %s has no labels, and is not used.", location, name)
    files = [
        _complete(f"{location}, {n}", t, labels + pictured, options) for n, t in tables.items()
    ]
    rows = Table(files, options)
    if not pictured:
        return rows
    pictures = [
        (file.place(row), cell["bytes"] or Path(cell["path"]))
        for file in files
        for row, cell in enumerate(file.columns[column_key(pictured[0])].to_pylist())
    ]
    images = WithTargets(Images(pictures, [""] * len(pictures)), rows.goal, rows.is_test)
    images.owners, images.groups, images.times = rows.owners, rows.groups, rows.times
    images.group_name = rows.group_name
    return images


def _splits(location: str) -> Iterator[tuple[str, Any]]:
    """Yield the training split, and then those that could be the test set."""
    # This cannot be scoped: the libraries read these once, on import, and keep them for good.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    try:
        from flwr_datasets import FederatedDataset
    except ImportError:
        advice = "In novalayer's folder, run: pip install '.[datasets]'"
        raise DataError(f"{location} needs the datasets extra. {advice}") from None
    name, configuration = location.removeprefix(HUB_PREFIX), None
    if ":" in name and not Path(name).exists():
        name, _, configuration = name.rpartition(":")
    try:
        source = FederatedDataset(
            dataset=name, subset=configuration, partitioners={"train": 1}, shuffle=False
        )
        train = source.load_split("train")
    except Exception as error:  # The hub's client has many kinds of error.
        reason, wants_configuration, _ = str(error).partition("\nExample of usage")
        if wants_configuration:
            reason = f"{' '.join(reason.split())}. Name one, as {HUB_PREFIX}{name}:CONFIGURATION."
        raise DataError(f"Cannot load the train split of {location}: {reason}") from error
    if configuration is None and train.config_name not in (None, "default"):
        log.info("%s: the configuration is %s.", location, train.config_name)
    yield "train", train
    for candidate in _TEST_SPLITS:
        try:
            yield candidate, source.load_split(candidate)
        except ValueError:
            continue


def _is(feature: object, kind: str) -> bool:
    import datasets

    return isinstance(feature, getattr(datasets, kind))


def _as_table(split: Any) -> pa.Table:
    """Return the rows with the classes' names in place of their numbers."""
    table = split.with_format("arrow")[:]
    for i, name in enumerate(table.column_names):
        feature, codes = split.features[name], table[name]
        if _is(feature, "ClassLabel"):
            known = pc.if_else(pc.less(codes, 0), None, codes)  # -1 stands for no label.
            table = table.set_column(i, name, pa.array(feature.names).take(known))
        elif _is(getattr(feature, "feature", None), "ClassLabel"):
            names = feature.feature.names
            lists = [row and [names[c] for c in row if c >= 0] for row in codes.to_pylist()]
            table = table.set_column(i, name, pa.array(lists, pa.list_(pa.string())))
    return table


def _is_absent(column: pa.ChunkedArray) -> Tensor:
    is_absent: Tensor = pc.is_null(column, nan_is_null=True).to_numpy()
    return is_absent


def _is_hidden(label: str, test: pa.Table, train: pa.Table) -> bool:
    """Whether a test split's labels are withheld: all are null, or a filler that is no label."""
    if label not in test.column_names or _is_absent(test[label]).all():
        return True
    if pa.types.is_nested(test[label].type):
        return False
    values = test[label].unique().to_pylist()
    if values not in ([-1], [""]):
        return False
    return values[0] not in train[label].unique().to_pylist()


def _complete(origin: str, table: pa.Table, needed: list[str], options: ReadOptions) -> TableFile:
    """Leave out the rows that lack what is `needed`, since a user cannot correct them."""
    lacks = np.zeros(len(table), bool)
    for name in needed:
        lacks |= _is_absent(table[name])
    if not lacks.any():
        return TableFile.of_arrow(origin, table, options)
    if lacks.all():
        raise DataError(f"{origin}: no row has a value in {list_few(needed)}.")
    message = "%s: %d of %d rows lack a value in %s, and are left out."
    log.warning(message, origin, lacks.sum(), len(table), " or ".join(needed))
    numbers = (np.flatnonzero(~lacks) + 1).tolist()
    return TableFile.of_arrow(origin, table.filter(~lacks), options, numbers)
