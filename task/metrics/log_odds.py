"""Log-odds, which order samples as probabilities do but never round to 0 or 1."""

import numpy as np

from task.common import Tensor

_BLOCK = 1 << 20
_LARGEST = 1e300


def sigmoid(log_odds: Tensor) -> Tensor:
    probability: Tensor = 0.5 + 0.5 * np.tanh(0.5 * log_odds.astype(np.float64))
    return probability


def class_logits(outputs: Tensor) -> Tensor:
    """Return a logit for each class, also for a model with one output."""
    logits = outputs.reshape(len(outputs), 1) if outputs.ndim == 1 else outputs
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def blocks(count: int, length: int) -> list[slice]:
    """Cut `count` rows of `length` values into parts whose float64 copies are small."""
    step = max(1, _BLOCK // length)
    return [slice(start, start + step) for start in range(0, count, step)]


class OneAgainstRest:
    """The log-odds of each class against all the others, under softmax(logits)."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self.predicted = logits.argmax(axis=1)
        parts = [self._summarise(rows) for rows in blocks(*logits.shape)]
        self._largest, self.of_predicted = np.concatenate(parts, axis=1)
        self._total = 1 + np.exp(-self.of_predicted)

    def _summarise(self, rows: slice) -> Tensor:
        """Sum the other classes apart from the largest, beside which they may vanish."""
        others = _widened(self._logits[rows].T)
        top = (self.predicted[rows], np.arange(others.shape[1]))
        largest = others[top]
        others[top] = -np.inf
        second = others.max(axis=0)
        others -= second
        rest = np.log(np.exp(others, out=others).sum(axis=0))
        return np.array([largest, largest - second - rest])

    def of(self, classes: Tensor) -> Tensor:
        """Return a row for each of the `classes`, with a value for each sample."""
        if self._logits.shape[1] == 2:
            difference: Tensor = _widened(self._logits.T[classes])
            return difference - _widened(self._logits.T[1 - classes])
        shifted = _widened(self._logits.T[classes])
        shifted -= self._largest
        is_top = classes[:, None] == self.predicted
        others = self._total - np.exp(shifted)
        others[is_top] = 1
        shifted -= np.log(others, out=others)
        np.copyto(shifted, self.of_predicted, where=is_top)
        return shifted


def _widened(logits: Tensor) -> Tensor:
    wide = logits.astype(np.float64, order="C")
    # Only the difference of two float64 can overflow.
    return wide.clip(-_LARGEST, _LARGEST, out=wide) if logits.itemsize >= 8 else wide
