"""The running loss and accuracy of training. The sums stay on the device until the end."""

from collections import deque
from typing import Any

import numpy as np
import torch

from task.objectives import Measure
from task.objectives.classes import top1_correct
from task.training.plan import Fit

_MOST_WAITING_BYTES = 1 << 18


class RunningMetrics:
    """The mean loss of all steps, and the accuracy of the last `window` steps."""

    def __init__(self, score: Measure | None, window: int) -> None:
        self.steps = self._seen = 0
        self._score = score
        self._sizes: deque[int] = deque(maxlen=window)
        self._hits: deque[torch.Tensor] = deque(maxlen=window)
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, outputs: Any, targets: Any, loss: torch.Tensor, count: int) -> None:
        if not self.steps:
            self._loss_sum = torch.zeros((), device=loss.device)
        self.steps += 1
        self._seen += count
        self._sizes.append(count)
        self._loss_sum.add_(loss.detach(), alpha=count)
        if self._score is top1_correct and outputs.dim() <= 2:
            self._waiting.append((outputs.detach(), targets))
            if outputs.nbytes * len(self._waiting) > _MOST_WAITING_BYTES:
                self._score_waiting()
        elif self._score is not None:
            with torch.no_grad():
                self._hits.append(torch.as_tensor(self._score(outputs, targets).sum()).reshape(1))

    def fit(self) -> Fit:
        self._score_waiting()
        accuracy = None
        if self._hits:
            # Summed in order, so that the result does not depend on the device.
            hits = np.cumsum(torch.cat(list(self._hits)).float().cpu().numpy())[-1]
            accuracy = float(hits) / sum(self._sizes)
        return Fit(self.steps, float(self._loss_sum) / self._seen, accuracy)

    def _score_waiting(self) -> None:
        """Score many steps in one call. A user's score cannot wait: its outputs may not join."""
        if self._waiting:
            outputs, targets = map(torch.cat, zip(*self._waiting, strict=True))
            sizes = [len(batch) for _, batch in self._waiting]
            self._hits.extend(top1_correct(outputs, targets).split(sizes))
            self._waiting = []
