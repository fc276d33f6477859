"""Predicts for new images, rows or texts."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from novalayer.trained.model_file import TrainedModel
from task.common import DataError, RefusalError, Tensor
from task.data.readers.images import ImageFiles, Images, is_image
from task.data.readers.listing import names_under, note_skipped
from task.data.readers.own import read_one
from task.data.readers.table import Table
from task.data.readers.table_file import TableFile
from task.data.samples import ReadOptions, Samples
from task.data.spec import DataSpec
from task.objectives.predictions import predictions

_CHUNK_ROWS = 4096


def predict_csv(
    trained: TrainedModel, source: Path, *, code: str | None, device: str, options: ReadOptions
) -> str:
    """Return one line per input: its file or line number, and the objective's prediction."""
    spec, learner = trained.spec(code), trained.learner(code, device)
    samples = _read(source, spec, options)
    try:
        stored = samples.encode(spec)
    except RefusalError as error:
        raise DataError(f"Cannot label {source}: {error}.") from None
    chunks = (stored[start : start + _CHUNK_ROWS] for start in range(0, len(stored), _CHUNK_ROWS))
    outputs = np.concatenate([learner.outputs(spec.model_inputs(chunk)) for chunk in chunks])
    return as_csv(spec, samples.describe_rows(), outputs)


def as_csv(spec: DataSpec, names: Sequence[str], outputs: Tensor) -> str:
    columns, text = predictions(spec, outputs), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_text, ["input", *columns]))
    writer.writerows(map(as_text, row) for row in zip(names, *columns.values(), strict=True))
    return text.getvalue()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(
        r"[+-]?[\d.]*(e[+-]\d+)?", cell
    )
    return f"'{cell}" if is_formula else cell


def _read(source: Path, spec: DataSpec, options: ReadOptions) -> Samples:
    if not source.exists():
        raise DataError(f"There is no {source}.")
    folder, names = (
        (source, names_under(source)) if source.is_dir() else (source.parent, [source.name])
    )
    pictures = list(filter(is_image, names))
    if pictures:
        note_skipped(folder, [name for name in names if not is_image(name)])
        return Images(ImageFiles(folder, pictures), [""] * len(pictures))
    kinds = {column.name: column.kind for column in spec.columns}
    options = options.model_copy(update={"kinds": kinds, "unlabelled": True})
    if source.suffix.lower() == ".txt" and list(kinds.values()) == ["text"]:
        return Table([TableFile.of_lines(source, *kinds)], options)
    return read_one(str(source), options)
