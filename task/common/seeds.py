"""Randomness as a pure function of (seed, purpose, round, client id)."""

import hashlib
import json

import numpy as np


def derive_rng(seed: int, purpose: str, round: int = 0, client: str = "") -> np.random.Generator:
    """Return a random generator that depends on the arguments alone.

    No generator outlives its purpose, so the number of workers, the order of replies and resuming
    a run change no draw.

    >>> first, again = (derive_rng(0, "shuffle", round=3, client="a") for _ in range(2))
    >>> first.random() == again.random()
    True
    """
    key = json.dumps([seed, purpose, round, client]).encode()
    return np.random.default_rng(int.from_bytes(hashlib.sha256(key).digest(), "big"))
