"""Randomness as a pure function of (seed, purpose, round, client id)."""

import hashlib
import json

import numpy as np


def derive_rng(seed: int, purpose: str, round: int = 0, client: str = "") -> np.random.Generator:
    """Return a generator that depends on its arguments and on nothing that happened before."""
    key = json.dumps([seed, purpose, round, client]).encode()
    return np.random.default_rng(int.from_bytes(hashlib.sha256(key).digest(), "big"))
