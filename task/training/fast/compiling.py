"""Compiles a loop with Numba on its first call, and keeps the machine code on disk."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    # Fused multiply-adds, but no licence to reorder sums or to assume that nothing is NaN.
    options = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True}
    try:
        return cast(Callable[P, R], numba.njit(cache=True, **options)(function))
    except RuntimeError:  # There is no folder to keep the machine code in.
        return cast(Callable[P, R], numba.njit(**options)(function))
