"""Labels new images, rows or texts."""

import csv
import io
import re
from pathlib import Path
from typing import Literal

import numpy as np

from novalayer.trained.model_file import TrainedModel
from task.common import DataError, RefusalError
from task.data.readers import images
from task.data.readers.own import files_under, note_skipped, read_one
from task.data.readers.table import Table
from task.data.readers.table_file import TableFile
from task.data.samples import ReadOptions, Samples
from task.data.spec import DataSpec
from task.objectives.classes import predict_classes

DecimalMark = Literal["point", "comma"] | None

_CHUNK_ROWS = 4096


def predict_csv(
    trained: TrainedModel, source: Path, *, code: str | None, device: str, decimal: DecimalMark
) -> str:
    """Return one line per input: its file or line number, its label, and that label's share."""
    spec, learner = trained.card.spec, trained.learner(code, device)
    samples = _read(source, spec, decimal)
    try:
        stored = samples.encode(spec)
    except RefusalError as error:
        raise DataError(f"Cannot label {source}: {error}.") from None
    chunks = np.split(stored, range(_CHUNK_ROWS, len(stored), _CHUNK_ROWS))
    logits = np.concatenate([learner.outputs(spec.model_inputs(chunk)) for chunk in chunks])
    labels, probabilities = predict_classes(logits)

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["input", "label", "probability"])
    for name, label, share in zip(samples.describe_rows(), labels, probabilities, strict=True):
        writer.writerow([as_text(name), as_text(spec.classes[label]), f"{share:.4f}"])
    return text.getvalue()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-]?[\d.]*", cell)
    return f"'{cell}" if is_formula else cell


def _read(source: Path, spec: DataSpec, decimal: DecimalMark) -> Samples:
    if not source.exists():
        raise DataError(f"There is no {source}.")
    files = files_under(source) if source.is_dir() else [source]
    pictures = [(str(file), file) for file in files if file.suffix.lower() in images.SUFFIXES]
    if pictures:
        note_skipped(source, [file for file in files if file.suffix.lower() not in images.SUFFIXES])
        return images.Images(pictures, [""] * len(pictures))
    kinds = {column.name: column.kind for column in spec.columns}
    options = ReadOptions(kinds=kinds, decimal=decimal, unlabelled=True)
    if source.suffix.lower() == ".txt" and list(kinds.values()) == ["text"]:
        return Table([TableFile.of_lines(source, *kinds)], options)
    return read_one(str(source), options)
