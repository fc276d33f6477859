"""Measures the memory of a long-running process, and keeps its heap small."""

import ctypes
from contextlib import suppress

import psutil

_M_ARENA_MAX = -8  # From malloc.h.


def resident_bytes() -> int:
    """Return the resident memory of this process, and of all that it has started."""
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def release_free_memory() -> None:
    """Return the heap's free pages. glibc keeps them, for each thread that has held a tensor."""
    with suppress(AttributeError):  # Other C libraries have no such function.
        ctypes.CDLL(None).malloc_trim(0)


def share_one_heap() -> None:
    """Have the threads that start from now on allocate from one heap.

    glibc gives each thread its own, and each of those grows to the most that it has ever held.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
