"""Makes the spellings of one name compare equal, the same way at every site."""

import hashlib
import re
import unicodedata
from collections.abc import Collection
from itertools import islice

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
# Where simulated clients find their samples and keep their state, in the run directory.
SAMPLES_FOLDER, CLIENTS_FOLDER = "scratch", "clients"

_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0{1,2})?", re.ASCII)
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.\d{1,18})?", re.ASCII)


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def value_key(text: str) -> str:
    """Return what identifies a label or category: "Cat " is "cat", and "1.0" is "1"."""
    key = unicodedata.normalize("NFKC", tidy(text)).casefold()
    if re.fullmatch(r"-?\d(\.\d+)?e[+-]0\d", key, re.ASCII) and float(key).is_integer():
        return str(int(float(key)))  # As NumPy's savetxt writes a label.
    whole = _WHOLE_NUMBER.fullmatch(key)
    return whole[1] if whole else key


def column_key(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", tidy(text)).casefold()).strip()


def value_order(text: str) -> tuple[bool, float, str]:
    """Sort numbers by value, and before words."""
    key = value_key(text)
    is_number = bool(_NUMBER.fullmatch(key))
    return (not is_number, float(key) if is_number else 0.0, key)


def client_id(name: str) -> str:
    """Turn any name into one that can be a file's name. Different names stay different."""
    name = tidy(name)
    if re.fullmatch(NAME_PATTERN, name):
        return name
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    stem = "-".join(re.findall(r"[A-Za-z0-9]+", letters))[:50] or "client"
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def list_few(names: Collection[object], most: int = 8) -> str:
    """List the first few names for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, islice(names, most))) + rest
