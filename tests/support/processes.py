"""Runs the real commands, and keeps track of what they start."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = Path(sys.executable).parent


def flags(**settings):
    return [part for n, value in settings.items() for part in (f"--{n.replace('_', '-')}", value)]


def environment(**extra):
    return {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", **extra}


def run(*command, expect=0, timeout=400, env=None, **options):
    """Return the command's output, after checking its exit code."""
    done = subprocess.run(
        list(map(str, command)),
        env=env or environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout


def novalayer(*arguments, expect=0, **settings):
    output = run("novalayer", *arguments, *flags(**settings), expect=expect)
    assert "Traceback" not in output
    return output


def wait_until(condition, seconds=240, context=str):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, f"Gave up waiting.\n{context()}"
        time.sleep(0.02)
    return found


def alive(processes):
    def lives(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def needs(condition, reason):
    """Skip for want of something, except in CI, which provides everything."""
    if not condition:
        (pytest.fail if os.environ.get("NOVALAYER_NO_SKIPS") else pytest.skip)(f"Needs {reason}.")


class Background:
    """A command whose output goes to a file. As a context, it leaves nothing running."""

    def __init__(self, log, *command, env=None, **options):
        self.log = log
        with log.open("wb") as file:
            self.process = psutil.Popen(
                list(map(str, command)),
                env=env or environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                **options,
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, seconds=240):
        def met():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"The process has ended.\n{self.output()}"
            return found

        return wait_until(met, seconds, self.output)

    def wait_for(self, text, times=1):
        self.wait_until(lambda: self.output().count(text) >= times)

    def wait(self, expect=0, timeout=400):
        wait_until(lambda: self.process.poll() is not None, timeout, self.output)
        assert self.process.returncode == expect, self.output()
        return self.output()

    def tree(self):
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def find(self, text):
        def matches(process):
            with suppress(psutil.Error):
                command = process.cmdline()
                return "guardian.py" not in "".join(command[:3]) and text in " ".join(command[:3])

        return [process for process in alive(self.tree()) if matches(process)]

    def workers(self):
        """Return Ray's workers that have loaded torch. Ray sometimes fails to set their titles."""

        def has_torch(process):
            with suppress(psutil.Error):
                return any("libtorch" in part.path for part in process.memory_maps())

        children = (child for raylet in self.find("raylet/raylet") for child in raylet.children())
        return list(filter(has_torch, children))

    def kill_all(self):
        """`kill -9` the whole tree at one moment."""
        frozen = set()
        while running := set(self.tree()) - frozen:
            for process in running:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGSTOP)
            frozen |= running
        for process in frozen:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        wait_until(lambda: not alive(frozen), 30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
