"""Which metrics lead a report or a progress line, and how they are written."""

import re
from collections.abc import Mapping

_LABELS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "f1": "F1",
    "auc": "AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "c_index": "C-index",
}
# A user's own metric counts as an error if one of these words is in its name.
_ERRORS = re.compile(
    r"loss(es)?|errors?|distance|mae|r?msl?e|s?mape|nll|perplexity|brier|ece|[wc]er|hausdorff|hd95"
)


def headline(metrics: Mapping[str, object]) -> str | None:
    """Name the metric that stands for the others."""
    first = next(iter(metrics), None)
    # Multi-label lists F1 first, since its accuracy is high even if no label is ever given.
    if first == "f1":
        return first
    return next((name for name in ("accuracy", "r2", "c_index") if name in metrics), first)


def shown(metrics: Mapping[str, object]) -> list[str]:
    """Name the one or two metrics that a progress line shows."""
    first = headline(metrics)
    if first is None:
        return []
    second = "auc" if "sensitivity" in metrics else "mae"
    return [first, second] if second in metrics and second != first else [first]


def higher_is_better(name: str) -> bool:
    return not any(_ERRORS.fullmatch(word) for word in re.split(r"[\W_]+", name.lower()))


def label(name: str) -> str:
    """Return a metric's name as it is written within a sentence."""
    return _LABELS.get(name, name)
