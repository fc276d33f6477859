"""Compiles a loop with Numba on its first call, and keeps the machine code on disk."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def compiled(function: F) -> F:
    # Fused multiply-adds, but no licence to reorder sums or to assume that nothing is NaN.
    options = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # There is no folder to keep the machine code in.
        return cast(F, numba.njit(**options)(function))
