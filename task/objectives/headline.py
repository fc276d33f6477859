"""Which metrics lead a report or a progress line, and how they are written."""

from collections.abc import Mapping
from typing import TypeVar

from task.metrics import RECALL

T = TypeVar("T")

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
    second = "auc" if "sensitivity" in metrics or recalls(metrics) else "mae"
    return [first, second] if second in metrics and second != first else [first]


def direction(name: str, declared: Mapping[str, bool | None]) -> int:
    """Return 1 if higher values are better, -1 if lower ones are, and 0 if that is not known.

    `declared` is the field `higher_is_better` of a row, which lists a task's own metrics.
    """
    if name in declared:
        return {True: 1, False: -1, None: 0}[declared[name]]
    if name in ("loss", "mae", "rmse"):
        return -1
    return int(name in (*_LABELS, "sensitivity", "specificity") or name.startswith(RECALL))


def recalls(metrics: Mapping[str, T]) -> dict[str, T]:
    """Return each class's recall by the class's name, where no class is the positive one."""
    return {n.removeprefix(RECALL): v for n, v in metrics.items() if n.startswith(RECALL)}


def label(name: str) -> str:
    """Return a metric's name as it is written within a sentence."""
    if name.startswith(RECALL):
        return f"recall of {name.removeprefix(RECALL)}"
    return _LABELS.get(name, name)
