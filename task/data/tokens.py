"""Turns text into ids by hashing, so that sites share no vocabulary and still agree."""

import re
import unicodedata
import zlib
from collections.abc import Iterable

VOCABULARY = 2**16
"""Id 0 is padding."""
MAX_TOKENS = 200
WORD_FEATURES = 512
"""How many inputs a text column gets in a vector of features."""

# Chinese and Japanese have no spaces, so each character counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Vowel signs and accents, which `\w` would split words at.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff\u0e30-\u0e4e"
_WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W{UNSPACED}]|[{_MARKS}])+")


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def token_ids(tokens: Iterable[str]) -> list[int]:
    return [1 + zlib.crc32(token.encode()) % (VOCABULARY - 1) for token in tokens]
