"""Measures the memory of a long-running process, and returns what it has freed to the system."""

import ctypes
from contextlib import suppress

import psutil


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
