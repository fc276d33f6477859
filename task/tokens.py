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

_WORD = re.compile(r"\w+")


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def token_ids(tokens: Iterable[str]) -> list[int]:
    return [1 + zlib.crc32(token.encode()) % (VOCABULARY - 1) for token in tokens]
