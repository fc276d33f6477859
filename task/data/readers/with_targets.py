"""Samples whose inputs come from one reader, and whose targets from another."""

from task.common import Tensor
from task.data.lazy import Inputs
from task.data.readers.targets import Targets
from task.data.samples import Samples
from task.data.spec import DataSpec
from task.data.summary import Summary


class WithTargets(Samples):
    def __init__(self, inputs: Samples, targets: Targets, is_test: Tensor | None) -> None:
        self._inputs = inputs
        self._targets = targets
        self.labels = targets.strata
        self.is_test = is_test

    def summarise(self, train_rows: Tensor) -> Summary:
        facts = {"classes": (), **self._targets.facts(train_rows)}
        return self._inputs.summarise(train_rows).model_copy(update=facts)

    def encode(self, spec: DataSpec) -> Inputs:
        return self._inputs.encode(spec)

    def targets(self, spec: DataSpec) -> Tensor:
        return self._targets.encode(spec)

    def describe_rows(self) -> list[str]:
        return self._inputs.describe_rows()
