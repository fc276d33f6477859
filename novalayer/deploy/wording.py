"""Commands as a person types them, and sizes as a person reads them."""

import shlex


def typed(*words: object) -> str:
    return shlex.join(map(str, words))


def in_units(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
