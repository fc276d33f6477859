"""Compiles a loop with Numba on its first call, and keeps the machine code on disk."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def compiled(function: F) -> F:
    """Allow fused multiply-adds, but not to reorder sums or to assume that nothing is NaN."""
    return _compile(function, {"contract"})


def summing(function: F) -> F:
    """Let the compiler also choose the order of sums, so that it can vectorise a dot product."""
    return _compile(function, {"contract", "reassoc"})


def _compile(function: F, licences: set[str]) -> F:
    options = {"fastmath": licences, "error_model": "numpy", "forceinline": True}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # There is no folder to keep the machine code in.
        return cast(F, numba.njit(**options)(function))
