"""What a report says first: how sure its headline is, and who gained against training alone."""

from collections.abc import Iterable

from novalayer.comparison import held_out
from novalayer.comparison.intervals import wilson
from novalayer.report.metric import ACCURACY, Metric, four_digits
from novalayer.results import Run
from task.common import SettingsError, list_few


def interval_of(run: Run, metric: Metric, kind: str) -> str:
    """Return Wilson's interval in words. Only an accuracy over independent rows has one."""
    score = metric.of(run, kind)
    if score is None or metric != ACCURACY or run.settings.get("group-column"):
        return ""
    low, high = wilson(score, sum(held_out.scored_samples(run).values()))
    return f"95% interval {metric.text(low)} to {metric.text(high)}"


def against_alone(run: Run, alone: Run, metric: Metric) -> str:
    """Compare each client's own model with what `local` gave it on the same samples."""
    if alone.settings.get("algorithm") != "local" or not alone.finished:
        raise SettingsError(f"{alone.path} is not a finished run of the algorithm local.")
    ours, theirs = (
        (held_out.identity(own), own.settings.get("seed"), held_out.scored_samples(own))
        for own in (run, alone)
    )
    if ours != theirs:
        raise SettingsError(
            f"{alone.path} was not scored on the same samples as {run.path}: it needs the same "
            "data, split and seed, and every client's last score."
        )
    own, other = metric.by_client(run), metric.by_client(alone)
    return winners_and_losers(((run.names[c], own[c], other[c]) for c in own if c in other), metric)


def winners_and_losers(scores: Iterable[tuple[str, float, float]], metric: Metric) -> str:
    """`scores` are each client's name, its score, and its score when it trains alone."""
    changes = [(name, ours - alone) for name, ours, alone in scores]
    changes.sort(key=lambda change: -abs(change[1]))
    if not changes:
        return ""
    gained, lost = (
        [f"{name} ({_signed(d, metric)})" for name, d in changes if way * metric.sign * d > 1e-9]
        for way in (1, -1)
    )
    unit = f"points of {metric.label}" if metric.is_percentage else metric.label
    sentences = [
        f"Against training alone, {len(gained)} of {len(changes)} clients gained and "
        f"{len(lost)} lost.",
        *([f"Gains, in {unit}: {list_few(gained)}."] if gained else []),
        *([f"Losses{'' if gained else f', in {unit}'}: {list_few(lost)}."] if lost else []),
        "At a client with few held-out samples, chance alone can make such a difference.",
    ]
    return " ".join(sentences)


def _signed(change: float, metric: Metric) -> str:
    if metric.is_percentage:
        return f"{100 * change:+.1f}"
    return f"{change:+.3f}" if metric.is_up_to_one else "+" * (change > 0) + four_digits(change)
