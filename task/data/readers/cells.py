"""Holds a table's cells as text, in less memory than their file takes."""

from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import DataError, Tensor, log

MAX_COLUMNS = 5000

NumberedRow: TypeAlias = tuple[int, list[str]]

_CHUNK_BYTES = 1 << 17
_UNPACKED_BYTES = 1 << 21
_BLOCK_ROWS, _BLOCK_CELLS = 500, 50_000
_PROGRESS_CELLS = 20_000_000


@contextmanager
def plain_allocator() -> Iterator[None]:
    """Arrow's own allocator, which the whole process shares, holds on to tens of megabytes."""
    previous = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(previous)


class PackedColumn:
    """Compressed text in which a NUL ends each cell. No text file holds one."""

    type = pa.string()

    def __init__(self) -> None:
        self._pieces: list[tuple[bytes, int]] = []
        self._rest = bytearray()

    def extend(self, cells: Iterable[str], pack_from: int) -> None:
        self._rest += "\0".join(cells).encode()
        self._rest.append(0)
        if len(self._rest) >= pack_from:
            self._pieces.append((pa.compress(self._rest, "zstd", asbytes=True), len(self._rest)))
            self._rest = bytearray()

    def iterchunks(self) -> Iterator[pa.Array]:
        text = b""
        for piece, size in self._pieces:
            text += pa.decompress(piece, size, "zstd", asbytes=True)
            if len(text) >= _CHUNK_BYTES:
                yield _split(text)
                text = b""
        if text or self._rest:
            yield _split(text + self._rest)


def _split(text: bytes) -> pa.Array:
    return pc.split_pattern(pa.array([text[:-1]], pa.string()), "\0").flatten()


class FilteredColumn:
    """Those cells of a column of text that `is_kept` marks."""

    type = pa.string()

    def __init__(self, column: PackedColumn, is_kept: Tensor) -> None:
        self._column, self._is_kept = column, is_kept

    def iterchunks(self) -> Iterator[pa.Array]:
        start = 0
        for chunk in self._column.iterchunks():
            yield chunk.take(np.flatnonzero(self._is_kept[start : start + len(chunk)]))
            start += len(chunk)


def filtered(
    column: PackedColumn | pa.ChunkedArray, is_kept: Tensor
) -> FilteredColumn | pa.ChunkedArray:
    if isinstance(column, pa.ChunkedArray):
        return column.filter(is_kept)
    return FilteredColumn(column, is_kept)


class Cells(NamedTuple):
    header: list[str]
    columns: Sequence[PackedColumn | pa.ChunkedArray]
    lines: Sequence[int]
    """The line on which each row starts."""
    delimiter: str | None = None
    has_known_header: bool = True
    """False if no row names a column that was looked for."""
    typed: Collection[int] = ()
    """The columns in which a spreadsheet's own numbers were written with a decimal point."""


def check_width(origin: object, width: int) -> None:
    if width > MAX_COLUMNS:
        raise DataError(f"{origin} has {width} columns, and the limit is {MAX_COLUMNS}.")


def collect(
    origin: str, header: list[str], rows: Iterator[NumberedRow], delimiter: str | None
) -> Cells:
    """Store the rows below a header. A spreadsheet has no `delimiter`."""
    width = len(header)
    check_width(origin, width)
    unit = "line" if delimiter else "row"
    columns = [PackedColumn() for _ in header]
    lines = array("I")
    pack_from = min(max(_UNPACKED_BYTES // width, 2048), _CHUNK_BYTES)
    block_rows = min(_BLOCK_ROWS, _BLOCK_CELLS // width)
    reported = 0
    for block in iter(lambda: list(islice(rows, block_rows)), []):
        kept = []
        for line, row in block:
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise DataError(f"{origin}, {unit} {line}: {_misfit(len(row), width, delimiter)}")
            if row[0] == header[0] and row[:width] == header:
                log.info("%s, %s %d: the header is repeated, and is skipped.", origin, unit, line)
                continue
            lines.append(line)
            kept.append(row)
        for column, cells in zip(columns, zip(*kept, strict=False), strict=False):
            column.extend(cells, pack_from)
        if (len(lines) - reported) * width >= _PROGRESS_CELLS:
            reported = len(lines)
            log.info("%s: %d rows read so far.", origin, reported)
    return Cells(header, columns, lines, delimiter)


def _misfit(count: int, width: int, delimiter: str | None) -> str:
    if delimiter is None:
        return "a cell to the right of the last column has a value. Name its column, or empty it."
    advice = f"A cell that contains {delimiter!r} needs quotes around it."
    if count < width:
        advice = f"Keep a {delimiter!r} for each empty cell."
    return f"the row has {count} cells, and the header has {width}. {advice}"
