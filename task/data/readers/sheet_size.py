"""Refuses a small spreadsheet that would unpack to more than the machine holds."""

import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from task.common import log
from task.data.samples import LONG_READ, check_fits_in_memory

# The reader lays out the whole rectangle around a sheet's values, and copies it once.
_CELL_BYTES = 64
_XLSX_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,7})(\d{1,12})["'][^<>]*(?<!/)>""")
_ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)(\s[^<>]*|/?)>")
_ODS_REPEATS = re.compile(rb"""-repeated=["'](\d{1,12})""")
_ERROR_CELL = re.compile(rb"""\st=["']e["']""")
_BLOCK = 1 << 22


def check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_fits_in_memory(f"Unpacking {path}", size, "Save the sheet as CSV, or a part of it.")
        if size > LONG_READ:
            log.info("%s: unpacking %d MB.", path, size / 1e6)
        for member in archive.infolist():
            blocks = _blocks(archive, member)
            is_ods = member.filename == "content.xml"
            rows, width = _ods_extent(blocks) if is_ods else _xlsx_extent(path, blocks)
            what = f"A sheet of {path} has values as far as row {rows} and column {width}, and"
            check_fits_in_memory(what, rows * width * _CELL_BYTES, "Delete the stray cells.")


def _xlsx_extent(path: Path, blocks: Iterator[bytes]) -> tuple[int, int]:
    """Also tell of error cells, which the reader gives as empty ones."""
    columns: set[bytes] = set()
    rows = errors = 0
    for text in blocks:
        found = _XLSX_CELL.findall(text)
        columns.update(letters for letters, _ in found)
        rows = max(rows, max((int(row) for _, row in found), default=0))
        errors += len(_ERROR_CELL.findall(text)) if found else 0
    if errors:
        log.warning("%s: %d cells hold an error such as #DIV/0!, and count as empty.", path, errors)
    return rows, max(map(_column_number, columns), default=0)


def _ods_extent(blocks: Iterator[bytes]) -> tuple[int, int]:
    """One tag can stand for a million rows or cells."""
    row = column = rows = width = 0
    for text in blocks:
        for tag, attributes in _ODS_TAG.findall(text):
            repeats = _ODS_REPEATS.search(attributes)
            count = int(repeats[1]) if repeats else 1
            if tag == b"table":
                row = 0
            elif tag == b"table-row":
                row, column = row + count, 0
            else:
                column += count
                if b"value" in attributes or b"formula" in attributes:
                    rows, width = max(rows, row), max(width, column)
    return rows, width


def _blocks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the XML in pieces that end between two tags."""
    with archive.open(member) as file:
        rest = b""
        for block in iter(lambda: file.read(_BLOCK), b""):
            text, end, rest = (rest[-_BLOCK:] + block).rpartition(b">")
            yield text + end


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
