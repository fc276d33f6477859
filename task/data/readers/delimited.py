"""Reads CSV and TSV files as people save them, with every cell as text."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from bs4.dammit import UnicodeDammit

from task.common.errors import DataError
from task.common.log import log
from task.common.names import column_key

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50
_CHUNK_ROWS = 5000


@dataclass(frozen=True)
class Cells:
    header: list[str]
    columns: list[pa.ChunkedArray]
    lines: list[int]
    """The line on which each row starts."""
    delimiter: str | None = None


def read_text(path: Path) -> str:
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = "\0" if decoded.unicode_markup is None else decoded.unicode_markup
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(
            f"{path}, line {line}: a NUL byte, so this is not a text file. Save it as CSV in UTF-8."
        )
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
    rows = _rows(path, text, delimiter)
    header = next(row for line, row in rows if line == header_line)
    if any(line < header_line for line, _ in itertools.islice(_rows(path, text, delimiter), 1)):
        log.info(
            "%s: the header is on line %d, and the lines above it are skipped.", path, header_line
        )
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    header = header[:width]

    chunks: list[list[pa.Array]] = [[] for _ in header]
    lines: list[int] = []
    while block := list(itertools.islice(rows, _CHUNK_ROWS)):
        kept = []
        for line, row in block:
            if len(row) < width or "".join(row[width:]).strip():
                advice = f"A cell that contains {delimiter!r} needs quotes around it."
                advice = (
                    f"Keep a {delimiter!r} for each empty cell." if len(row) < width else advice
                )
                raise DataError(
                    f"{path}, line {line}: the row has {len(row)} cells, and the header has "
                    f"{width}. {advice}"
                )
            if row[0] == header[0] and row[:width] == header:
                log.info("%s, line %d: the header is repeated, and is skipped.", path, line)
                continue
            lines.append(line)
            kept.append(row)
        for column, cells in zip(chunks, zip(*kept, strict=False), strict=False):
            column.append(pa.array(cells, pa.string()))
    return Cells(header, [pa.chunked_array(c, pa.string()) for c in chunks], lines, delimiter)


def _rows(
    path: Path, text: str, delimiter: str, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, each with the line on which it starts."""
    record: list[str] = []

    def source() -> Iterator[str]:
        for physical in io.StringIO(text, newline=""):
            record.append(physical)
            yield physical
        record.append("")  # Within a row, only an open quote makes the reader ask for more.

    reader, line = csv.reader(source(), delimiter=delimiter, skipinitialspace=True), 1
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
        rows = list(
            itertools.islice(_rows(path, start, delimiter, strict=False), _HEADER_SEARCH_ROWS)
        )
        names = [[column_key(cell) for cell in row if cell.strip()] for _, row in rows]
        matches = [len(set(found).intersection(wanted)) for found in names]
        for i, (line, row) in enumerate(rows):
            # A title may name the label too, but has another width than the row below it, or is
            # followed by the real header.
            below = min(i + 1, len(rows) - 1)
            has_index = not row[0].strip()
            fits = len(names[below]) - has_index <= len(names[i]) <= len(rows[below][1])
            is_last = below == i or not matches[below]
            rank = (
                (True, fits, len(names[i]) > 1, is_last, matches[i], -line, len(names[i]))
                if matches[i]
                else (False, len(names[i]), -line)
            )
            candidates.append((rank, delimiter, line))
    if not candidates:
        raise DataError(f"{path} is empty.")
    _, delimiter, line = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, line
