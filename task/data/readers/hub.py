"""Hugging Face data sets, through Flower Datasets."""

import os
from pathlib import Path

import pyarrow as pa

from task.common.errors import DataError
from task.common.names import column_key, list_few
from task.data.named.catalog import HUB_PREFIX
from task.data.readers.images import Images
from task.data.readers.table import Table
from task.data.readers.table_file import TableFile
from task.data.samples import ReadOptions, Samples

_NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


def read_hub(name: str, options: ReadOptions) -> Samples:
    # This cannot be scoped: the libraries read these once, on import, and keep them for good.
    os.environ.update(_NO_TELEMETRY)
    try:
        import datasets
        from flwr_datasets import FederatedDataset
    except ImportError:
        raise DataError(
            f"{HUB_PREFIX}{name} needs the datasets extra. In novalayer's folder, run: "
            "pip install '.[datasets]'"
        ) from None
    try:
        source = FederatedDataset(dataset=name, partitioners={"train": 1}, shuffle=False)
        splits = [source.load_split("train")]
    except Exception as error:  # The hub's client has many kinds of error.
        raise DataError(f"Cannot load the train split of {HUB_PREFIX}{name}: {error}") from error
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
    labelled = [c for c, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    pictured = [c for c, kind in features.items() if isinstance(kind, datasets.Image)]
    if len(labelled) == 1 and not options.label_column:
        options = options.model_copy(update={"label_column": column_key(labelled[0])})
    tables = [split.with_format("arrow")[:] for split in splits]
    for place, table in enumerate(tables):
        for column in labelled:
            names = pa.array(features[column].names).take(table[column])
            tables[place] = tables[place].set_column(
                table.column_names.index(column), column, names
            )
    files = [TableFile.of_arrow(f"{HUB_PREFIX}{name}", table, options) for table in tables]
    rows = Table(files, options)
    if not pictured:
        return rows
    if len(pictured) > 1:
        raise DataError(f"{HUB_PREFIX}{name} has several columns of images: {list_few(pictured)}.")
    cells = [cell for table in tables for cell in table[pictured[0]].to_pylist()]
    pictures = [
        (f"{HUB_PREFIX}{name}, image {i}", c["bytes"] or Path(c["path"]))
        for i, c in enumerate(cells)
    ]
    images = Images(pictures, [rows.labels.names[code] for code in rows.labels.codes])
    images.is_test, images.owners = rows.is_test, rows.owners
    return images
