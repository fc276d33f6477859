"""Sets a run's scores beside the trivial baseline, in words."""

from collections.abc import Iterator

from novalayer.report.metric import KINDS, Metric, leading, metrics_of
from novalayer.results import Run
from task.common import list_few
from task.data.spec import DataSpec
from task.objectives.baseline import RULES

_HARDLY_ANY = 0.05


def baseline_of(run: Run, metric: Metric, client: str | None = None) -> float | None:
    if run.baseline is None:
        return None
    metrics = run.baseline.metrics if client is None else run.baseline.clients.get(client, {})
    return metrics.get(metric.name)


def baseline_rule(spec: DataSpec | None) -> str:
    return RULES[spec.objective] if spec else ""


def baseline_line(run: Run, spec: DataSpec | None) -> str:
    """Return nothing for a run without a baseline."""
    values = {metric.label: baseline_of(run, metric) for metric in leading(metrics_of(run))}
    scores = [f"{label} {value:.4f}" for label, value in values.items() if value is not None]
    return f"Baseline, {baseline_rule(spec)}: {', '.join(scores)}." if scores else ""


def shortfalls(run: Run, spec: DataSpec | None) -> Iterator[str]:
    """Say where the scores are worth less than they look."""
    metric = metrics_of(run)[0]
    if not _beats(metric, [metric.of(run, kind) for kind in KINDS], baseline_of(run, metric)):
        yield f"No model beats the baseline's {metric.label}."
    elif not run.invented_clients:  # Some of those are made to have one class.
        scores = [metric.by_client(run, kind) for kind in KINDS]
        behind = [
            run.names[client]
            for client in run.clients
            if not _beats(metric, [s.get(client) for s in scores], baseline_of(run, metric, client))
        ]
        if behind:
            yield f"At {list_few(behind)}, no model beats the baseline's {metric.label}."
    if spec is None or spec.positive is None:
        return
    positive = f"“{spec.classes[spec.positive]}”"
    for name, samples in (("sensitivity", "that are"), ("specificity", "that are not")):
        share = Metric(name).of(run, "global")
        if share is not None and share < _HARDLY_ANY:
            yield (
                f"The global model, which `export` gives, recognises {share:.0%} of the held-out "
                f"samples {samples} {positive}."
            )


def _beats(metric: Metric, values: list[float | None], baseline: float | None) -> bool:
    """What cannot be compared passes."""
    known = [value for value in values if value is not None]
    if baseline is None or not known:
        return True
    return any(metric.sign * (value - baseline) > 1e-9 for value in known)
