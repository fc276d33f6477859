"""Hugging Face data sets, through Flower Datasets."""

import os
from pathlib import Path

import pyarrow as pa

from task.common import DataError, column_key, list_few
from task.data.named.catalog import HUB_PREFIX
from task.data.readers.images import Images
from task.data.readers.table import Table
from task.data.readers.table_file import TableFile
from task.data.readers.with_targets import WithTargets
from task.data.samples import ReadOptions, Samples


def read_hub(location: str, options: ReadOptions) -> Samples:
    # This cannot be scoped: the libraries read these once, on import, and keep them for good.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    try:
        import datasets
        from flwr_datasets import FederatedDataset
    except ImportError:
        advice = "In novalayer's folder, run: pip install '.[datasets]'"
        raise DataError(f"{location} needs the datasets extra. {advice}") from None
    name = location.removeprefix(HUB_PREFIX)
    try:
        source = FederatedDataset(dataset=name, partitioners={"train": 1}, shuffle=False)
        splits = [source.load_split("train")]
    except Exception as error:  # The hub's client has many kinds of error.
        raise DataError(f"Cannot load the train split of {location}: {error}") from error
    for candidate in ("test", "validation"):
        try:
            split = source.load_split(candidate)
        except ValueError:
            continue
        classes = [c for c, kind in split.features.items() if isinstance(kind, datasets.ClassLabel)]
        if all(min(split.unique(column)) >= 0 for column in classes):  # -1 hides a test label.
            splits.append(split)
            break

    features = splits[0].features
    label_columns = [c for c, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    image_columns = [c for c, kind in features.items() if isinstance(kind, datasets.Image)]
    if len(label_columns) == 1 and not options.label_column:
        options = options.model_copy(update={"label_column": column_key(label_columns[0])})
    tables = []
    for split in splits:
        table = split.with_format("arrow")[:]
        for column in label_columns:
            names = pa.array(features[column].names).take(table[column])
            table = table.set_column(table.column_names.index(column), column, names)
        tables.append(table)
    rows = Table([TableFile.of_arrow(location, table, options) for table in tables], options)
    if not image_columns:
        return rows
    if len(image_columns) > 1:
        raise DataError(f"{location} has several columns of images: {list_few(image_columns)}.")
    cells = [cell for table in tables for cell in table[image_columns[0]].to_pylist()]
    contents = [cell["bytes"] or Path(cell["path"]) for cell in cells]
    pictures = [(f"{location}, image {i}", content) for i, content in enumerate(contents)]
    images = WithTargets(Images(pictures, [""] * len(pictures)), rows.goal, rows.is_test)
    images.owners = rows.owners
    return images
