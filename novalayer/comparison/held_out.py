"""Which samples the runs of a comparison were scored on."""

import statistics
from collections.abc import Collection

from novalayer.results import Run, final_row
from server_app.run.directory import RunDirectory

# Whole patients cannot always make up `test-fraction` exactly.
_NEAR_FRACTION = 0.02


def scored_samples(run: Run) -> dict[str, int]:
    """Return how many samples each client's final score is of."""
    row = final_row(run)
    return {client: row["clients"][client]["test_samples"] for client in row.get("evaluated", ())}


def identity(run: Run) -> tuple[str | None, float]:
    """Return what is equal for two runs of one seed if they were scored on the same samples."""
    fraction = 0 if run.kept else run.settings.get("validation-fraction", 0)
    return RunDirectory(run.path).info().data_checksum, fraction


def overlap(runs: Collection[Run]) -> float | None:
    """Return the held-out samples divided by the others, if each run draws its own.

    Return `None` if some client's may be the same in every run.
    """
    if len(runs) < 2 or not _are_drawn_anew(runs):
        return None
    held_out = statistics.fmean(sum(scored_samples(run).values()) for run in runs)
    total = statistics.fmean(
        sum(run.clients[c]["samples"] + run.clients[c]["test_samples"] for c in scored_samples(run))
        for run in runs
    )
    return held_out / (total - held_out) if 0 < held_out < total else None


def _are_drawn_anew(runs: Collection[Run]) -> bool:
    first = next(iter(runs))
    settings = first.settings
    if settings.get("fold"):
        return True
    if settings.get("test-set") == "central" or settings.get("order-column"):
        return False
    if len({identity(run) for run in runs}) == 1:
        return False
    # One client may bring a test table, while the others are split at random.
    for client, facts in first.clients.items():
        counts = {run.clients.get(client, {}).get("test_samples") for run in runs}
        total = facts["samples"] + facts["test_samples"]
        off = abs(facts["test_samples"] - settings.get("test-fraction", 0) * total)
        if len(counts) == 1 and off > max(1, _NEAR_FRACTION * total):
            return first.invented_clients
    return True
