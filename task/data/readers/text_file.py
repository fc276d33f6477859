"""Opens a text file in the encoding that it turns out to have."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from bs4.dammit import EncodingDetector

from task.common import DataError, log

_BLOCK = 1 << 20


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def open_text(path: Path) -> TextIO:
    """Line ends stay as they are. The whole text, which can be far larger, is never held."""
    detector = EncodingDetector(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    data = detector.markup
    encoding = next((name for name in detector.encodings if _decodes(data, name)), None)
    if encoding is None:
        log.warning("%s: some characters cannot be decoded, and are replaced.", path)
        encoding = detector.sniffed_encoding or "utf-8"
    line = 1
    for text in _decoded(data, encoding, "replace"):
        before, nul, _ = text.partition("\0")
        line += before.count("\n")
        if nul:
            problem = "a NUL byte, so this is not a text file. Save it as CSV in UTF-8."
            raise DataError(f"{path}, line {line}: {problem}")
    if not encoding.startswith("utf"):
        log.warning("%s is not UTF-8, so it is read as %s.", path, encoding)
    file = path.open("rb")
    file.seek(path.stat().st_size - len(data))  # Past the byte-order mark.
    return io.TextIOWrapper(file, encoding, errors="replace", newline="")


def _decoded(data: bytes, encoding: str, errors: str) -> Iterator[str]:
    blocks = (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
    return codecs.iterdecode(blocks, encoding, errors)


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        b"-".decode(encoding, "ignore")  # Refuses a codec that makes no text.
        for _ in _decoded(data, encoding, "strict"):
            pass
    except (UnicodeError, LookupError):
        return False
    return True
