"""Refuses a small spreadsheet that would unpack to more than the machine holds."""

import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from task.common import log
from task.data.samples import LONG_READ, check_fits_in_memory

# The reader lays out the whole rectangle around a sheet's values, with this much for each cell.
_CELL_BYTES = 32
_FILLED_CELL = re.compile(rb"<(?:\w+:)?c\s[^<>]*?\br=[\"']([A-Z]{1,7})(\d{1,12})[\"'][^<>]*(?<!/)>")
_ERROR_CELL = re.compile(rb"\st=[\"']e[\"']|:value-type=\"error\"")
_BLOCK = 1 << 22


def check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_fits_in_memory(f"Unpacking {path}", size, "Save the sheet as CSV, or a part of it.")
        if size > LONG_READ:
            log.info("%s: unpacking %d MB.", path, size / 1e6)
        errors = 0
        for member in archive.infolist():
            columns, rows = set(), 0
            for text in _blocks(archive, member) if member.filename.endswith(".xml") else ():
                found = _FILLED_CELL.findall(text)
                columns.update(letters for letters, _ in found)
                rows = max(rows, max((int(row) for _, row in found), default=0))
                errors += len(_ERROR_CELL.findall(text))
            width = max(map(_column_number, columns), default=0)
            what = f"A sheet of {path} has values as far as row {rows} and column {width}, and"
            check_fits_in_memory(what, rows * width * _CELL_BYTES, "Delete the stray cells.")
    if errors:
        log.warning("%s: %d cells hold an error such as #DIV/0!, and count as empty.", path, errors)


def _blocks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the XML in pieces that end between two tags."""
    with archive.open(member) as file:
        rest = b""
        for block in iter(lambda: file.read(_BLOCK), b""):
            text, end, rest = (rest[-_BLOCK:] + block).rpartition(b">")
            yield text + end


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
