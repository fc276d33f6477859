"""Holds the work on one message to the site's limits on memory, disk and time."""

import time
from pathlib import Path

from client_app.policy import Policy, PolicyError
from novalayer.deploy.stored_runs import stored_runs
from novalayer.memory import resident_bytes
from task.common import RefusalError

_DISK_SECONDS = 2.0


class Limits:
    def __init__(self, policy: Policy, state_dir: Path, deadline: float) -> None:
        """After `deadline`, on the monotonic clock, the server no longer takes the reply."""
        self._policy, self._state_dir, self._deadline = policy, state_dir, deadline
        self._started = self._disk_checked = time.monotonic()

    def check(self) -> None:
        """This is cheap enough to call several times a second."""
        minutes, now = self._policy.max_minutes, time.monotonic()
        if now > self._deadline:
            raise RefusalError("no reply before the deadline")
        if minutes and now - self._started > 60 * minutes:
            raise _over("max-minutes", f"the work took over {minutes:g} minutes")
        self.check_memory()
        if now - self._disk_checked > _DISK_SECONDS:
            self.check_disk()

    def check_memory(self) -> None:
        most = self._policy.max_memory_gb
        if most and resident_bytes() > 1e9 * most:
            raise over_memory(self._policy)

    def check_disk(self) -> None:
        most, self._disk_checked = self._policy.max_disk_gb, time.monotonic()
        if most and sum(run.size for run in stored_runs(self._state_dir)) > 1e9 * most:
            taken = f"its runs take over {most:g} GB of disk"
            raise _over("max-disk-gb", taken, ", or make room with `novalayer deploy clean`")


def over_memory(policy: Policy) -> PolicyError:
    return _over("max-memory-gb", f"the work needs over {policy.max_memory_gb:g} GB of memory")


def _over(rule: str, fact: str, other_way: str = "") -> PolicyError:
    return PolicyError(rule, f"{fact}. Its operator can raise the limit in site.toml{other_way}")
