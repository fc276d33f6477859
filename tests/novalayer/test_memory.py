"""The process's heap."""

import subprocess
import sys

_THREADS = """
import ctypes, sys, threading
from novalayer.memory import share_one_heap
if sys.argv[1] == "shared":
    share_one_heap()
thread = threading.Thread(target=bytearray, args=(100_000,))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def heaps(choice):
    command = [sys.executable, "-c", _THREADS, choice]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.count("Arena")


def test_threads_share_one_heap_only_if_asked_to():
    assert heaps("shared") == 1 < heaps("usual")
