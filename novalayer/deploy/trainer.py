"""Keeps a site's training process warm, and replaces one that dies, hangs or passes a limit."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from flwr.app import Message

from novalayer.adapter.envelope import read_message, write_message
from novalayer.launch.environment import flower_environment
from novalayer.launch.guardian import guarded, log_lines
from task.common import NovalayerError, log

_WATCH_SECONDS = 0.2


class TrainerDiedError(NovalayerError):
    pass


class Trainer:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._start()

    def _start(self) -> None:
        self.is_used = False
        self._stack = ExitStack()
        self._pipe, theirs = Pipe()
        self._stack.enter_context(self._pipe)
        # A thread talks to it, since a process that hangs would block a write too.
        self._thread = self._stack.enter_context(ThreadPoolExecutor(1))
        command = [sys.executable, "-P", "-m", f"{__name__}_process", str(theirs.fileno())]
        environment = flower_environment(self._home)
        with theirs:
            process = guarded(command, env=environment, cwd=self._home, pass_fds=[theirs.fileno()])
            self._guardian = self._stack.enter_context(process)
        threading.Thread(target=_echo, args=(self._guardian,), daemon=True).start()

    def answer(
        self, message: Message, node_config: Mapping[str, Any], watch: Callable[[], None]
    ) -> Message:
        """Return the ClientApp's reply. `watch` is called meanwhile, and raises to end the work."""
        if self._guardian.poll() is not None:
            log.warning("The training process had died. Starting another.")
            self.replace()
        self.is_used = True
        reply = self._thread.submit(_exchange, self._pipe, message, node_config)
        try:
            while not wait([reply], _WATCH_SECONDS).done:
                watch()
            return reply.result()
        except (EOFError, OSError):
            self.replace()
            raise TrainerDiedError from None
        except NovalayerError:
            self.replace()
            raise

    def memory(self) -> int:
        """Return the resident bytes of the process, and of all that it has started."""
        total = 0
        with suppress(psutil.Error):
            for process in psutil.Process(self._guardian.pid).children(recursive=True):
                with suppress(psutil.Error):
                    total += process.memory_info().rss
        return total

    def replace(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._stack.close()


def _exchange(pipe: Connection, message: Message, node_config: Mapping[str, Any]) -> Message:
    pipe.send_bytes(json.dumps(node_config).encode())
    write_message(pipe, message)
    return read_message(pipe)


def _echo(process: subprocess.Popen[bytes]) -> None:
    assert process.stdout is not None
    with process.stdout:
        for line in log_lines(process):
            log.info("%s", line.rstrip())
