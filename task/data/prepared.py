"""Samples that need no reader."""

import numpy as np

from task.common import RefusalError, Tensor
from task.data.agreement import Summary
from task.data.samples import Labels, Samples
from task.data.spec import DataSpec


class Prepared(Samples):
    """Samples that are encoded already. Those after the first `train_count` are for testing."""

    def __init__(
        self, spec: DataSpec, inputs: Tensor, labels: Tensor, train_count: int | None
    ) -> None:
        self.spec = spec
        self.inputs = inputs
        self.labels = Labels(spec.classes, labels.astype(np.int64))
        self.is_test = None if train_count is None else np.arange(len(labels)) >= train_count

    def summarise(self, train_rows: Tensor) -> Summary:
        return Summary(kind="prepared", spec=self.spec)

    def encode(self, spec: DataSpec) -> Tensor:
        difference = spec.difference(self.spec)
        if difference:
            raise RefusalError(f"its data does not fit: {difference}")
        return self.inputs
