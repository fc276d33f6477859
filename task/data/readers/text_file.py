"""Opens a text file, in the encoding of its byte-order mark or else in the one that was set."""

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import webencodings

from task.common import DataError
from task.data.samples import ReadOptions

_BLOCK = 1 << 20
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_WHERE = "If the clients' files differ, put encoding in site.toml, or in {} beside this file."


def read_text(path: Path, options: ReadOptions | None = None) -> str:
    with open_text(path, options or ReadOptions()) as file:
        return file.read()


def open_text(path: Path, options: ReadOptions) -> TextIO:
    """Check the whole file, and open it. Line ends stay as they are, and the text is never held."""
    if options.revision == 1:
        return _open_as_revision_1(path)
    with path.open("rb") as file:
        start = file.read(3)
    mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
    label = options.encoding or "utf-8"
    if webencodings.lookup(label) is None:
        problem = f"{label!r} is no known encoding"
        raise DataError(f"{problem}. Use a name such as windows-1252.", public=problem)
    encoding = _check(path, label)
    if not mark and encoding.name != "utf-8" and _is_utf8_beyond_ascii(path):
        raise DataError(
            f"{path} is UTF-8, and encoding is {label}, which would garble it. Set encoding to "
            f"utf-8. {_WHERE.format(path.stem + '.columns.toml')}",
            public="its table is UTF-8, and the run has another encoding",
        )
    return _opened(path, len(mark), encoding.codec_info.name)


def _check(path: Path, label: str) -> webencodings.Encoding:
    """Return the file's encoding, or name the first line that is not text in it."""
    line = 1
    try:
        texts, encoding = webencodings.iter_decode(_blocks(path), label, errors="strict")
        for text in texts:
            before, nul, _ = text.partition("\0")
            line += before.count("\n")
            if nul:
                problem = "a NUL byte, so this is not a text file. Save it as CSV in UTF-8."
                raise DataError(f"{path}, line {line}: {problem}")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise DataError(
            f"{path}, line {line}: the text is not valid {label}. Save the file as UTF-8, or set "
            "encoding to the file's own, such as windows-1252, iso-8859-2 or shift_jis. "
            + _WHERE.format(f"{path.stem}.columns.toml"),
            public=f"its table is not valid {label}. Its operator can set encoding in site.toml",
        ) from None
    return encoding


def _is_utf8_beyond_ascii(path: Path) -> bool:
    return not all(block.isascii() for block in _blocks(path)) and _decodes(_blocks(path), "utf-8")


def _open_as_revision_1(path: Path) -> TextIO:
    """Guess the encoding as it was guessed when the run began, so that its data stays the same."""
    from bs4.dammit import EncodingDetector

    detector = EncodingDetector(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    fitting = (name for name in detector.encodings if _decodes([detector.markup], name))
    encoding = next(fitting, detector.sniffed_encoding or "utf-8")
    return _opened(path, path.stat().st_size - len(detector.markup), encoding, "replace")


def _opened(path: Path, start: int, encoding: str, errors: str = "strict") -> TextIO:
    file = path.open("rb")
    file.seek(start)
    return io.TextIOWrapper(file, encoding, errors, newline="")


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_BLOCK), b"")


def _decodes(blocks: Iterable[bytes], encoding: str) -> bool:
    try:
        for _ in codecs.iterdecode(blocks, encoding):
            pass
    except (UnicodeError, LookupError):
        return False
    return True
