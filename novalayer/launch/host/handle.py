"""Starts the process that simulates a federation, hands it runs, and follows them.

It opens no port of Flower's. Runs arrive in a folder that only this user can enter, and Ray's
ports ask for a token that only its processes have.
"""

import secrets
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pydantic import BaseModel

from novalayer.launch.display import Display
from novalayer.launch.environment import new_workspace, ray_environment
from novalayer.launch.follow import CrashError, has_finished
from novalayer.launch.guardian import guarded
from novalayer.launch.resources import Resources
from server_app.run.directory import RunDirectory
from server_app.run.events import EventReader
from strategies.protocol.messages import ClientInfo
from task.common.storage import write_atomically, writing

ORDER, LOG = "order.json", "simulation.log"
_POLL_SECONDS = 0.03


class Order(BaseModel):
    directory: Path
    clients: Sequence[ClientInfo]
    patience: float
    """How long the first round may wait for the workers. With 0 it begins while they start."""


class Host:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        workspace = self._workspace = new_workspace()
        environment = ray_environment(workspace, resources.ray_address)
        if not resources.ray_address:
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        command = [sys.executable, "-m", "novalayer.launch.host", resources.model_dump_json()]
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, workspace, ignore_errors=True)
            # This stays readable after the workspace is gone.
            self._early_log = stack.enter_context((workspace / LOG).open("a+b"))
            # The workspace is the working directory too, so that workers import nothing from here.
            host = guarded(
                command,
                delete_after=workspace,
                env=environment,
                cwd=workspace,
                stdout=self._early_log,
            )
            self._process = stack.enter_context(host)
            self.close = stack.pop_all().close

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, order: Order, display: Display, meanwhile: Callable[[], None]) -> None:
        """Return when the run has finished, or raise with the cause.

        `meanwhile` is called once the first round has begun.
        """
        directory = RunDirectory(order.directory)
        events, has_begun = EventReader(directory), False
        if self.is_alive():
            text = order.model_dump_json().encode()
            write_atomically(self._workspace / ORDER, text, durable=False)
        while True:
            alive = self.is_alive()  # Asked first, so as not to miss a dying server's last event.
            for event in events.read():
                display.show(event)
                if has_finished(event):
                    return
                if event.kind == "trained" and not has_begun:
                    has_begun = True
                    meanwhile()
            if not alive:
                self._early_log.seek(0)
                with writing(directory.logs / LOG), (directory.logs / LOG).open("ab") as log:
                    shutil.copyfileobj(self._early_log, log)
                raise CrashError("The simulation's process has died.")
            time.sleep(_POLL_SECONDS)
