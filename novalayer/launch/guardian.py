"""Runs a command, and ends its whole process tree when the process that asked for it is gone.

Usage: guardian GRACE_SECONDS FOLDER_TO_DELETE COMMAND...

The parent holds this process's standard input, so even `kill -9` of the parent is noticed.
Flower and Ray start processes in new sessions, which no process group would cover.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> bool:
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap() -> dict[int, int]:
    """Collect the children that have ended, and return their exit codes."""
    codes = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            codes[pid] = os.waitstatus_to_exitcode(status)
    return codes


def _kill_tree(known: set[psutil.Process]) -> None:
    processes = known | set(psutil.Process().children(recursive=True))
    give_up = time.monotonic() + 10
    while processes and time.monotonic() < give_up:
        # Freeze first, so that no process can see another die and record that as a fault.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        time.sleep(0.02)
        _reap()
        processes = set(psutil.Process().children(recursive=True))


def main(grace: float, folder: str, command: list[str]) -> int:
    adopts_orphans = _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # noqa: PLW1509
    )
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())

    def wait_for_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    threading.Thread(target=wait_for_parent, daemon=True).start()
    known: set[psutil.Process] = set()
    codes: dict[int, int] = {}
    while child.pid not in codes and not stop.wait(0.2):
        codes = _reap()
        if not adopts_orphans:
            known = {process for process in known if process.is_running()}
            known |= set(psutil.Process().children(recursive=True))
    if child.pid not in codes and grace:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
    _kill_tree(known)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return 1 if codes.get(child.pid) else 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2], sys.argv[3:]))
