"""Removes what a site keeps of old runs, on request."""

import time
from collections.abc import Iterator
from datetime import datetime

from novalayer.deploy.kit import SiteKit
from novalayer.deploy.site import is_running
from novalayer.deploy.stored_runs import StoredRun, stored_runs
from novalayer.deploy.wording import in_units
from task.common import SettingsError, suggestion

_DAY = 24 * 3600


def list_runs(kit: SiteKit) -> Iterator[str]:
    runs = stored_runs(kit.state_dir)
    for run in runs:
        state = "with final models" if run.has_models else "unfinished"
        when = f"{datetime.fromtimestamp(run.changed):%Y-%m-%d %H:%M}"
        yield f"{run.folder.name}  {when}  {in_units(run.size):>10}  {state}"
    advice = "Nothing was removed. Choose with --older-than DAYS or --run ID."
    yield advice if runs else f"{kit.state_dir} holds no run."


def remove_runs(
    kit: SiteKit, run_id: str | None, days: float | None, *, models: bool
) -> Iterator[str]:
    """Yield a line for each run. The audit log always stays."""
    runs = stored_runs(kit.state_dir)
    names = [run.folder.name for run in runs]
    if run_id is not None and run_id not in names:
        raise SettingsError(f"{kit.state_dir} holds no run {run_id}.{suggestion(run_id, names)}")
    chosen = [run for run in runs if run_id in (None, run.folder.name) and _age(run) >= (days or 0)]
    for run in chosen:
        if run is runs[-1] and run_id is None and _age(run) < 1 and is_running(kit):
            yield f"Kept {run.folder.name}, which may be under way. --run removes it."
            continue
        stay = " Its final models stay." * (run.has_models and not models)
        yield f"Removed {in_units(run.remove(models=models))} of {run.folder.name}.{stay}"
    if not chosen:
        yield "No run is that old."


def _age(run: StoredRun) -> float:
    return max(time.time() - run.changed, 0) / _DAY
