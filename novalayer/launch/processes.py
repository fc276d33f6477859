"""Child processes that cannot outlive this one."""

import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def guarded(
    command: Sequence[str],
    *,
    environment: Mapping[str, str],
    cwd: Path,
    output: IO[bytes] | int = subprocess.PIPE,
    grace: float = 0.0,
    delete_after: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` until the block ends. It gets `grace` seconds to leave by itself."""
    script = Path(__file__).with_name("guardian.py")
    guardian = subprocess.Popen(
        [sys.executable, "-P", str(script), str(grace), str(delete_after or ""), *command],
        env=environment,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert guardian.stdin is not None
    try:
        yield guardian
    finally:
        guardian.stdin.close()
        guardian.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def log_lines(process: subprocess.Popen[bytes]) -> Iterator[str]:
    """Yield a Flower process's piped output, without colours, blank lines and its HTTP log."""
    for raw in process.stdout or ():
        line = re.sub(r"\x1b\[\d+m", "", raw.decode(errors="replace"))
        if not re.search(r"uvicorn\.access|^INFO ?:\s*$", line):
            yield line
