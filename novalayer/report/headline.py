"""What a report says first: how sure its headline is, and who gained against training alone."""

import math
from collections.abc import Iterable, Iterator

from novalayer.comparison import held_out
from novalayer.comparison.intervals import wilson
from novalayer.report.metric import (
    ACCURACY,
    LOSS,
    Metric,
    four_digits,
    kinds_of,
    leading,
    metrics_of,
    scored_count,
    untrained,
)
from novalayer.report.wording import defined_for
from novalayer.results import Run, final_row
from task.common import SettingsError, list_few

_MODELS = {"global": "Global model", "personal": "Personal models"}


def interval_of(run: Run, metric: Metric, kind: str) -> str:
    """Return Wilson's interval in words. Only an accuracy over independent rows has one."""
    score = metric.of(run, kind)
    if score is None or metric != ACCURACY or run.grouped:
        return ""
    defined = final_row(run).get(f"{kind}_counts", {}).get(metric.name, math.inf)
    low, high = wilson(score, min(defined, scored_count(run, kind)))
    return f"95% interval {metric.text(low)} to {metric.text(high)}"


def details(run: Run) -> Iterator[str]:
    """Say in the console what the headline scores leave out."""
    row, metrics, kinds = final_row(run), metrics_of(run), kinds_of(run)

    def listed(values: Iterable[tuple[Metric, float | None]]) -> str:
        return ", ".join(f"{own.label} {value:.4f}" for own, value in values if value is not None)

    if row.get("metrics_missing"):
        yield f"Some metrics are missing: {row['metrics_missing']}."
    for kind in kinds:
        if recalls := listed((own, own.of(run, kind)) for own in metrics if own.is_recall):
            yield f"{_MODELS[kind]}: {recalls}."
        for name, count in row.get(f"{kind}_counts", {}).items():
            yield f"{_MODELS[kind]}: {defined_for(name, count, scored_count(run, kind))}."
    within = row.get("global_within_clients", {})
    scores = listed((own, within.get(own.name)) for own in leading(metrics))
    if scores and "personal" in kinds and len(run.clients) > 1:
        yield f"Personal models are scored within clients. So scored, the global one has {scores}."
    if apart := untrained(run):
        count = len(apart["clients"])
        scores = listed((own, own.of_untrained(run)) for own in leading(metrics))
        yield (
            f"The personal scores leave out {count:,} of {len(row['evaluated']):,} clients, which "
            f"never trained. Their untrained models have {scores or 'no scores'}."
        )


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
    metric = metric if metric.sign else LOSS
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
