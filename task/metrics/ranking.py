"""AUC and ROC curves: exact for one client, and from histograms for several together.

The functions take a row of scores, and a row of whether each sample is positive, for each class.
"""

import numpy as np

from task.common import Tensor
from task.metrics.bins import merge

MOST_POINTS = 200
FALSE_POSITIVE_RATES = np.linspace(0, 1, 51)
"""Where the clients' own curves are averaged."""


def pair_counts(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's (positive, negative) pairs, and twice those in order plus the ties.

    scikit-learn's `roc_auc_score` gives the same ratio, but its checks take a millisecond for
    each class, which thousands of clients would pay in every round.
    """
    positives = truth.sum(axis=1)
    pairs, halves = positives * (truth.shape[1] - positives), np.zeros(len(truth), np.int64)
    ranked = np.sort(scores, axis=1)
    for row in np.flatnonzero(pairs).tolist():
        own, line = scores[row][truth[row]], ranked[row]
        halves[row] = (line.searchsorted(own) + line.searchsorted(own, "right")).sum()
    return pairs, halves - (pairs > 0) * positives**2


def mann_whitney(pairs: Tensor, halves: Tensor, samples: int) -> list[float]:
    """Return the test's normal approximation for each of the `pair_counts` that has a pair."""
    pairs, halves = pairs[pairs > 0], halves[pairs > 0]
    scores: list[float] = ((halves - pairs) / np.sqrt(pairs * (samples + 1) / 3)).tolist()
    return scores


def ties_in(histogram: Tensor, halves: Tensor) -> Tensor:
    """Return one client's pairs that share a bin, and their part of `halves`, for each class."""
    ordered, tied = _binned_pairs(histogram)
    return np.column_stack([tied, halves - 2 * ordered])


def pooled_aucs(histogram: Tensor, ties: Tensor) -> list[float | None]:
    """Return each class's AUC over all clients, from the sums of their histograms and `ties_in`.

    A pair within one client counts exactly. Pairs that span two clients and share a bin are taken
    to be in order as often as such pairs are within clients. So scores that crowd into a few
    bins, as they do early in training, do not pull the AUC to 0.5.
    """
    histogram = histogram.astype(np.float64)
    ordered, tied = _binned_pairs(histogram)
    own_tied, own_ordered = ties[:, 0].astype(np.float64), ties[:, 1] / 2
    wins = ordered + own_ordered + (tied - own_tied) * (own_ordered + 1) / (own_tied + 2)
    pairs = histogram.sum(axis=2).prod(axis=1)
    return [float(np.clip(w / p, 0, 1)) if p else None for w, p in zip(wins, pairs, strict=True)]


def _binned_pairs(histogram: Tensor) -> tuple[Tensor, Tensor]:
    """Count the pairs whose positive is in a higher bin, and those that share one."""
    negatives, positives = histogram[:, 0], histogram[:, 1]
    tied = np.einsum("kb,kb->k", positives, negatives)
    return np.einsum("kb,kb->k", positives, negatives.cumsum(axis=1)) - tied, tied


def own_curve(scores: Tensor, truth: Tensor) -> Tensor:
    """Return one class's true positive rate at each of the `FALSE_POSITIVE_RATES`."""
    threshold = np.unique(-scores, return_inverse=True)[1] + 1
    fpr, tpr = (np.bincount(threshold, side).cumsum() / side.sum() for side in (~truth, truth))
    rates: Tensor = np.interp(FALSE_POSITIVE_RATES, fpr, tpr)
    return rates


def roc_points(steps: Tensor, people: Tensor) -> dict[str, list[float]]:
    """Return a curve whose every segment holds several people.

    `steps` has the negatives and the positives of each bin, from the highest score down.
    """
    merged = np.add.reduceat(steps, merge(people, MOST_POINTS - 1), axis=1)
    rates = np.pad(merged.cumsum(axis=1), ((0, 0), (1, 0))) / steps.sum(axis=1, keepdims=True)
    return dict(zip(("fpr", "tpr"), rates.round(5).tolist(), strict=True))
