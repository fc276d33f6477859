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


def inlined(function: F) -> F:
    """For a part of other loops, which keep its machine code with their own."""
    return _compile(function, {"contract"}, cache=False)


def compiled_for(*constants: int) -> Callable[[F], F]:
    """For a closure. Numba would otherwise give its variants one name, in memory and on disk."""

    def named(function: F) -> F:
        function.__qualname__ += "".join(f"_{constant}" for constant in constants)
        return compiled(function)

    return named


def _compile(function: F, licences: set[str], *, cache: bool = True) -> F:
    options = {"fastmath": licences, "error_model": "numpy", "forceinline": True}
    try:
        return cast(F, numba.njit(cache=cache, **options)(function))
    except RuntimeError:  # There is no folder to keep the machine code in.
        return cast(F, numba.njit(**options)(function))
