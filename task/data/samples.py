"""What every source of samples offers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import psutil
from pydantic import Field

from task.common import DataError, RefusalError, Tensor, log
from task.common.names import list_few, tidy, value_key, value_order
from task.data.agreement import Summary
from task.data.spec import DataSpec, FrozenModel


class ReadOptions(FrozenModel):
    """How to read a table. Columns are named by `column_key`."""

    label_column: str | None = None
    client_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    kinds: dict[str, Literal["numeric", "categorical", "text"]] = Field(default_factory=dict)
    decimal: Literal["point", "comma"] | None = None
    natural: bool | None = None
    """Whether a folder's subfolders are clients. `None` goes by their look."""
    unlabelled: bool = False
    """For prediction, where the header is known by the columns in `kinds`."""


@dataclass(frozen=True, eq=False)
class Labels:
    names: tuple[str, ...]
    codes: Tensor

    @classmethod
    def of(cls, texts: Sequence[str], *, quiet: bool = False) -> "Labels":
        """Merge the spellings of each label under its commonest one."""
        counts = Counter(texts)
        names: dict[str, str] = {}
        for text in sorted(counts, key=lambda text: (-counts[text], text)):
            is_word = value_order(text)[0]
            names.setdefault(value_key(text), tidy(text) if is_word else value_key(text))
        renamed = {text: names[value_key(text)] for text in map(tidy, counts)}
        merged = [f"{text!r} is {name!r}" for text, name in renamed.items() if text != name]
        if merged and not quiet:
            log.warning("These spellings count as one: %s.", list_few(sorted(merged)))
        index = {key: i for i, key in enumerate(sorted(names, key=value_order))}
        code = {text: index[value_key(text)] for text in counts}
        codes = np.array([code[text] for text in texts], np.int64)
        return cls(tuple(names[key] for key in index), codes)

    def among(self, classes: Sequence[str]) -> Tensor:
        """Return each sample's index in `classes`."""
        if tuple(classes) == self.names:
            return self.codes
        index = {value_key(name): i for i, name in enumerate(classes)}
        unknown = [name for name in self.names if value_key(name) not in index]
        if unknown:
            raise RefusalError(f"it has classes that the model lacks: {list_few(unknown)}")
        return np.array([index[value_key(name)] for name in self.names], np.int64)[self.codes]


class Samples(ABC):
    """One holder's samples, not yet encoded."""

    labels: Labels
    is_test: Tensor | None = None
    """Given where the data comes divided into training and test samples."""
    owners: Labels | None = None
    """Given where a column names each sample's client."""

    @abstractmethod
    def summarise(self, train_rows: Tensor) -> Summary: ...

    @abstractmethod
    def encode(self, spec: DataSpec) -> Tensor:
        """Return every sample's inputs, as they are stored."""

    def describe_rows(self) -> list[str]:
        """Name each sample the way its owner would look it up."""
        return [str(row) for row in range(len(self.labels.codes))]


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


def check_fits_in_memory(what: object, size: int, advice: str) -> None:
    limit = psutil.virtual_memory().total // 4
    if size > limit:
        raise DataError(
            f"{what} would take {size / 1e9:.1f} GB, and the limit is a quarter of this machine's "
            f"memory, {limit / 1e9:.1f} GB. {advice}"
        )


def expect_kind(spec: DataSpec, own: str, *kinds: str) -> None:
    if spec.kind not in kinds:
        taken = "a table" if spec.columns else spec.kind
        raise RefusalError(f"its data is {own}, but the model takes {taken}")
