"""The AUC and the ROC curve of many clients' samples together."""

from collections.abc import Sequence

import numpy as np

from task.common import Tensor
from task.objectives.tallies.ranking import STEPS, Bins, Ranking, bins_of

_ROC_POINTS = 200


def pooled_aucs(rankings: Sequence[Ranking]) -> list[float | None]:
    """Return each class's AUC. A pair from two clients is a tie if their bins overlap."""
    if len(rankings) == 1:
        return list(rankings[0].aucs)
    count = len(rankings[0].aucs)
    groups = _groups(rankings)
    starts, ends, weights = np.hstack([_positive_bins(bins_of(group)) for group in groups])
    (starts, before_start), (ends, before_end) = _running(starts, weights), _running(ends, weights)
    through_class = before_start[starts.searchsorted(np.arange(count + 1) * STEPS)]
    wins, negatives = np.zeros(count), np.zeros(count)
    for group in groups:
        bins = bins_of(group)
        # Each negative bin loses to the positives above it, and to half of those that overlap it.
        not_above = before_start[starts.searchsorted(bins.ends)]
        below = before_end[ends.searchsorted(bins.starts, "right")]
        everyone = through_class[bins.rows + 1] - (not_above + below) / 2
        # For the pairs within a client, its exact AUC takes the place of what its bins say.
        sizes = np.array([ranking.sizes for ranking in group]).ravel()
        last = sizes.cumsum() - 1
        running = bins.positives.cumsum()
        own = running[last].repeat(sizes) - running + bins.positives / 2
        wins += np.bincount(bins.rows, (everyone - own) * bins.negatives)
        own_positives = np.add.reduceat(bins.positives, last + 1 - sizes).reshape(-1, count)
        own_negatives = np.add.reduceat(bins.negatives, last + 1 - sizes).reshape(-1, count)
        exact = np.array([[auc or 0.0 for auc in ranking.aucs] for ranking in group])
        wins += (exact * own_positives * own_negatives).sum(axis=0)
        negatives += own_negatives.sum(axis=0)
    pairs = np.diff(through_class) * negatives
    return [min(float(w / p), 1.0) if p else None for w, p in zip(wins, pairs, strict=True)]


def _positive_bins(bins: Bins) -> Tensor:
    [used] = bins.positives.nonzero()
    return np.array([bins.starts[used], bins.ends[used], bins.positives[used]])


def _running(places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the places in order, and the weight that lies before each and before the end."""
    order = places.argsort()
    return places[order], np.concatenate([[0], weights[order].cumsum()])


def _groups(rankings: Sequence[Ranking]) -> list[Sequence[Ranking]]:
    """Take many small clients at once, and few large ones."""
    step = max(1, 2**15 // max(sum(ranking.sizes) for ranking in rankings))
    return [rankings[start : start + step] for start in range(0, len(rankings), step)]


def roc_curves(rankings: Sequence[Ranking], rows: Sequence[int]) -> list[list[list[float]]]:
    """Return the false and the true positive rates of each of the `rows`, which have an AUC."""
    shifts = np.max([ranking.shifts for ranking in rankings], axis=0)
    parts = []
    for group in _groups(rankings):
        bins = bins_of(group)
        starts = bins.starts >> shifts[bins.rows] << shifts[bins.rows]
        parts.append([starts, bins.negatives, bins.positives])
    table = np.concatenate(parts, axis=1)
    curves = []
    for row in rows:
        starts, negatives, positives = table[:, table[0] // STEPS == row]
        highest_first = np.unique(-starts, return_inverse=True)[1] + 1
        fpr = np.bincount(highest_first, negatives).cumsum() / negatives.sum()
        tpr = np.bincount(highest_first, positives).cumsum() / positives.sum()
        # Points are kept at even distances along the curve, with both ends of a long step.
        kept = (fpr + tpr).searchsorted(np.linspace(0, 2, _ROC_POINTS // 2))
        kept = np.union1d(kept, np.maximum(kept - 1, 0))
        kept = kept if len(fpr) > _ROC_POINTS else np.arange(len(fpr))
        curves.append(np.round([fpr[kept], tpr[kept]], 5).tolist())
    return curves
