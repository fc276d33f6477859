"""Reads CSV and TSV files as people save them, with every cell as text."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from bs4.dammit import UnicodeDammit

from task.common import DataError, column_key, log

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50
_CHUNK_ROWS = 5000

_NumberedRow = tuple[int, list[str]]


class Cells(NamedTuple):
    header: list[str]
    columns: list[pa.ChunkedArray]
    lines: list[int]
    """The line on which each row starts."""
    delimiter: str | None = None


def read_text(path: Path) -> str:
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    # What cannot be decoded at all is refused like any other binary file.
    text = "\0" if decoded.unicode_markup is None else decoded.unicode_markup
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        problem = "a NUL byte, so this is not a text file. Save it as CSV in UTF-8."
        raise DataError(f"{path}, line {line}: {problem}")
    if not (decoded.original_encoding or "utf").startswith("utf"):
        log.warning("%s is not UTF-8, so it is read as %s.", path, decoded.original_encoding)
    return text


@contextmanager
def long_cells_allowed() -> Iterator[None]:
    """Raise the csv module's limit on a cell's length, which the whole process shares."""
    previous = csv.field_size_limit(2**27)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


@long_cells_allowed()
def read_delimited(path: Path, wanted: Collection[str]) -> Cells:
    """Read the table whose header names the most of the columns in `wanted`."""
    text = read_text(path)
    delimiter, header_line = _find_header(path, text[: 1 << 22], wanted)
    rows = _rows(path, text, delimiter, strict=True)
    first_line, header = next(rows)
    if first_line < header_line:
        header = next(row for line, row in rows if line == header_line)
        message = "%s: the header is on line %d, and the lines above it are skipped."
        log.info(message, path, header_line)
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    header = header[:width]

    chunks: list[list[pa.Array]] = [[] for _ in header]
    lines: list[int] = []
    while block := list(islice(rows, _CHUNK_ROWS)):
        kept = []
        for line, row in block:
            if len(row) < width or "".join(row[width:]).strip():
                problem = f"the row has {len(row)} cells, and the header has {width}"
                advice = f"A cell that contains {delimiter!r} needs quotes around it."
                if len(row) < width:
                    advice = f"Keep a {delimiter!r} for each empty cell."
                raise DataError(f"{path}, line {line}: {problem}. {advice}")
            if row[0] == header[0] and row[:width] == header:
                log.info("%s, line %d: the header is repeated, and is skipped.", path, line)
                continue
            lines.append(line)
            kept.append(row)
        for column, cells in zip(chunks, zip(*kept, strict=False), strict=False):
            column.append(pa.array(cells, pa.string()))
    return Cells(header, [pa.chunked_array(c, pa.string()) for c in chunks], lines, delimiter)


def _rows(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[_NumberedRow]:
    """Yield the rows that are not empty, each with the line on which it starts."""
    record: list[str] = []

    def source() -> Iterator[str]:
        for physical in io.StringIO(text, newline=""):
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


def _find_header(path: Path, start: str, wanted: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the header's line. With no match, the first widest row is it."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(path, start, delimiter, strict=False), _HEADER_SEARCH_ROWS))
        names = [[column_key(cell) for cell in row if cell.strip()] for _, row in rows]
        matches = [len(set(found).intersection(wanted)) for found in names]
        for i, (line, row) in enumerate(rows):
            width = len(names[i])
            rank: tuple[int, ...] = (False, width, -line)
            if matches[i]:
                # A title may name the label too, but has another width than the row below it, or
                # is followed by the real header.
                below = min(i + 1, len(rows) - 1)
                has_index = not row[0].strip()
                fits = len(names[below]) - has_index <= width <= len(rows[below][1])
                is_last = below == i or not matches[below]
                rank = (True, fits, width > 1, is_last, matches[i], -line, width)
            candidates.append((rank, delimiter, line))
    if not candidates:
        raise DataError(f"{path} is empty.")
    _, delimiter, line = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, line
