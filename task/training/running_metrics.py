"""The running loss and accuracy of training. The sums stay on the device until the end."""

from collections.abc import Callable

import torch

from task.task import top1_correct
from task.training.plan import Fit

_MOST_WAITING_BYTES = 1 << 18


class Tally:
    """Scores many steps' outputs in one call, which costs no more than scoring one step's."""

    def __init__(
        self,
        score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None,
        device: torch.device,
    ) -> None:
        self.steps = 0
        self._score = score
        self._loss_sum, self._hits = torch.zeros((), device=device), torch.zeros((), device=device)
        self._seen = self._seen_in_epoch = 0
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    def start_epoch(self) -> None:
        self._hits.zero_()
        self._waiting, self._seen_in_epoch = [], 0

    def add(self, outputs: torch.Tensor, targets: torch.Tensor, loss: torch.Tensor) -> None:
        count = targets.shape[0]
        self.steps += 1
        self._seen += count
        self._seen_in_epoch += count
        self._loss_sum.add_(loss.detach(), alpha=count)
        if self._score is not top1_correct:
            # A user's own score may take outputs of any form, which cannot be joined.
            self._count(outputs, targets)
            return
        self._waiting.append((outputs.detach(), targets))
        if outputs.nbytes * len(self._waiting) > _MOST_WAITING_BYTES:
            self._count_waiting()

    def fit(self) -> Fit:
        self._count_waiting()
        accuracy = None if self._score is None else float(self._hits) / self._seen_in_epoch
        return Fit(steps=self.steps, loss=float(self._loss_sum) / self._seen, accuracy=accuracy)

    def _count_waiting(self) -> None:
        if self._waiting:
            outputs, targets = map(torch.cat, zip(*self._waiting, strict=True))
            self._count(outputs, targets)
            self._waiting = []

    @torch.no_grad()
    def _count(self, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        if self._score is not None:
            self._hits.add_(self._score(outputs, targets).sum())
