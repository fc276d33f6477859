"""Wilson's intervals for the metrics of classes that are counts over counts."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from novalayer.comparison.intervals import Interval, wilson
from task.common import Tensor


def class_intervals(
    truth: Tensor, predicted: Tensor, groups: Tensor, classes: Sequence[str], positive: int | None
) -> dict[str, Interval]:
    """Return the intervals by the metric's name. `groups` numbers each sample's patient."""
    is_right = truth == predicted

    def among(rows: Tensor) -> Interval:
        return proportion_interval(is_right[rows], groups[rows])

    present = np.unique(truth).tolist()
    recalls = {label: among(truth == label) for label in present}
    values = [float(is_right[truth == label].mean()) for label in present]
    intervals = {
        "accuracy": proportion_interval(is_right, groups),
        "balanced_accuracy": _of_mean(values, list(recalls.values())),
    }
    intervals |= {f"recall_{classes[c]}": own for c, own in recalls.items() if c < len(classes)}
    if positive is None:
        return intervals
    is_positive, is_found = truth == positive, predicted == positive
    if is_positive.any():
        intervals["sensitivity"] = recalls[positive]
    if not is_positive.all():
        intervals["specificity"] = proportion_interval(
            ~is_found[~is_positive], groups[~is_positive]
        )
    if (is_positive | is_found).any():
        # F1 is 2J / (1 + J), where J is the share of these samples that is right.
        low, high = among(is_positive | is_found)
        intervals["f1"] = 2 * low / (1 + low), 2 * high / (1 + high)
    return intervals


def proportion_interval(hits: Tensor, groups: Tensor) -> Interval:
    """Count a patient's rows for as many independent ones as their agreement allows."""
    _, patients, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    share = float(hits.mean())
    variance = float(np.square(np.bincount(patients, hits - share)).sum()) / len(hits) ** 2
    if not variance:  # Nothing shows how far the rows agree, so they are taken to agree fully.
        return wilson(share, len(hits) ** 2 / float(np.square(sizes).sum()))
    return wilson(share, min(share * (1 - share) / variance, len(hits)))


def _of_mean(values: list[float], intervals: list[Interval]) -> Interval:
    """Combine independent proportions by adding their squared margins (Newcombe 1998)."""
    below, above = (math.dist(values, ends) / len(values) for ends in zip(*intervals, strict=True))
    return statistics.fmean(values) - below, statistics.fmean(values) + above
