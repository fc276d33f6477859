"""Reads CSV and TSV files as people save them, with every cell as text."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from task.common import DataError, log
from task.data.readers.cells import Cells, NumberedRow
from task.data.readers.header import SEARCH_ROWS, find_header
from task.data.readers.text_file import open_text
from task.data.readers.text_file import read_text as read_text
from task.data.samples import ReadOptions

_DELIMITERS = ",;\t|"
_SEARCH_CHARACTERS, _SEARCH_LINES = 1 << 22, 10_000


@contextmanager
def long_cells_allowed() -> Iterator[None]:
    """Raise the csv module's limit on a cell's length, which the whole process shares."""
    previous = csv.field_size_limit(2**27)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


@long_cells_allowed()
def read_delimited(path: Path, options: ReadOptions) -> Cells:
    with open_text(path, options) as file:
        beginning = file.tell()
        head = list(_first_lines(file))
        delimiters = _DELIMITERS
        # UCI parts some of its files by spaces.
        if path.suffix.lower() == ".data" and not any(
            d in line for d in delimiters for line in head
        ):
            delimiters += " "
        starts: dict[str | None, list[NumberedRow]] = {
            delimiter: list(islice(_rows(path, head, delimiter, strict=False), SEARCH_ROWS))
            for delimiter in delimiters
        }
        header = find_header(str(path), starts, options)
        del head, starts
        file.seek(beginning)
        rows = _rows(path, file, header.delimiter or ",", strict=True)
        return header.collect(str(path), rows, options)


def _first_lines(file: TextIO) -> Iterator[str]:
    left = _SEARCH_CHARACTERS
    for _ in range(_SEARCH_LINES):
        line = file.readline(left)
        if not line:
            return
        yield line
        left -= len(line)


def _rows(
    path: Path, lines: Iterable[str], delimiter: str, *, strict: bool
) -> Iterator[NumberedRow]:
    """Yield the rows that are not empty, each with the line on which it starts."""
    record: list[str] = []

    def source() -> Iterator[str]:
        for physical in lines:
            record.append(physical)
            yield physical
        record.append("")  # So that a quote left open on the last line is checked too.

    reader = csv.reader(source(), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        if strict and len(record) > 1:
            _check_quotes(f"{path}, line {line}", record, delimiter, len(row))
        if any(map(str.strip, row)):
            yield line, row
        line = reader.line_num + 1
        record.clear()


def _check_quotes(place: str, record: list[str], delimiter: str, width: int) -> None:
    """Make sure that a row of several lines is one, and that no stray quote has swallowed rows."""
    try:
        next(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(f"{place}: a quote is opened and never closed at a cell's end.") from None
    if width > 1 and len(record) > 3 and all(text.count(delimiter) == width - 1 for text in record):
        log.warning("%s: a quoted cell spans %d lines that look like rows.", place, len(record))
