"""Finds installed fonts for the characters that matplotlib's own font lacks."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

OWN_FONT = "DejaVu Sans"


def add_fonts(figure: Figure) -> set[str]:
    """Give each text the fonts that it needs. Return the characters that no font has."""
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    lacking = {character for text in texts for character in text.get_text()} - {"\n"}
    lacking -= _drawn_by(font_manager.findfont(OWN_FONT), lacking)
    if not lacking:
        return lacking
    families = []
    for path in _font_files():
        found = _drawn_by(path, lacking)
        if found:
            families.append(_registered(path))
            lacking -= found
        if not lacking:
            break
    for text in texts:
        text.set_fontfamily(["sans-serif", *families])
    return lacking


@contextmanager
def without_font_warnings() -> Iterator[None]:
    """matplotlib warns of each missing character, and of a font that has another weight."""
    logger = logging.getLogger(font_manager.__name__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
            yield
    finally:
        logger.setLevel(level)


def _drawn_by(path: str, characters: set[str]) -> set[str]:
    font = font_manager.get_font(path)
    return {character for character in characters if font.get_char_index(ord(character))}


@cache
def _font_files() -> list[str]:
    """Ask the system, since matplotlib's own list never learns of a font that is added later."""
    ranks = {}
    for path in font_manager.findSystemFonts():
        with suppress(OSError, RuntimeError):  # It is damaged, or holds only bitmaps.
            entry = font_manager.ttfFontProperty(FT2Font(path))
            if "lastresort" not in entry.name.lower().replace(" ", ""):  # That one draws boxes.
                is_plain = entry.style == "normal" and entry.weight == 400
                ranks[path] = (not is_plain, "Sans" not in entry.name, path)
    return sorted(ranks, key=ranks.__getitem__)


@cache
def _registered(path: str) -> str:
    font_manager.fontManager.addfont(path)
    return font_manager.ttfFontProperty(FT2Font(path)).name
