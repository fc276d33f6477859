"""Tables as samples: summarises the columns, and encodes the rows."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from task.common import DataError, Tensor, log
from task.common.names import list_few, value_key, value_order
from task.data.agreement import ColumnSummary, Summary, feature_count
from task.data.readers.table_file import USUAL_LABELS, TableFile
from task.data.samples import Labels, ReadOptions, Samples, check_fits_in_memory, expect_kind
from task.data.spec import MAX_CLASSES, Column, DataSpec
from task.data.tokens import WORD_FEATURES, token_ids, words

MAX_CATEGORIES = 100
# A rarer value could point at a person, and there is little to learn from it.
FEWEST_PER_CATEGORY = 3
# A column of many values may hold names or record numbers, so its values must recur more often.
MANY_VALUES = 20
FEWEST_AMONG_MANY = 20

_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]* ?[^\d\s]{1,6}")


class Table(Samples):
    """One table, or a training table followed by a test table."""

    def __init__(
        self, files: Sequence[TableFile], options: ReadOptions, *, positional: bool = False
    ) -> None:
        """`positional` columns are known only by their order, so extra ones are warned of."""
        self._files = files
        self._train = files[0]
        self._options = options
        self._positional = positional
        count = sum(len(file.lines) for file in files)
        if len(files) > 1:
            self.is_test = np.arange(count) >= len(self._train.lines)
        self._label = None
        self.labels = Labels(("",), np.zeros(count, np.int64))
        if not options.unlabelled:
            self._label = options.label_column or self._usual_label()
            self.labels = self._names_in(self._label, "label-column")
            self._check_classes()
        if options.client_column:
            self.owners = self._names_in(options.client_column, "client-column")

    def describe_rows(self) -> list[str]:
        return [str(line) for file in self._files for line in file.lines]

    def summarise(self, train_rows: Tensor) -> Summary:
        train = self._train
        for name, kind in self._options.kinds.items():
            train.require(name, f"{kind}-columns")
        absent = [name for name in self._options.ignore_columns if name not in train.columns]
        if absent:
            message = "%s has no column %s, which ignore-columns names."
            log.warning(message, train.origin, list_few(absent))
        taken = {self._label, self._options.client_column, *self._options.ignore_columns}
        columns = [self._summarise(name, train_rows) for name in train.columns if name not in taken]
        gaps = [column.name for column in columns if column.has_missing]
        if gaps:
            message = "%s: missing numbers count as the mean, and are flagged, in %s."
            log.info(message, train.origin, list_few(gaps))
        return Summary(kind="table", classes=self.labels.names, columns=tuple(columns))

    def encode(self, spec: DataSpec) -> Tensor:
        expect_kind(spec, "a table", "features", "tokens")
        for file in self._files:
            lacking = [column.name for column in spec.columns if column.name not in file.columns]
            if lacking:
                reason = f"lacks the columns {list_few(lacking)}"
                raise DataError(f"{file.origin} {reason}.", public=f"its table {reason}")
        origin = self._train.origin
        given = len(self._train.columns) - 1  # Without the label.
        if self._positional and f"x{given - 1:04d}" > spec.columns[-1].name:
            message = "%s has %d columns, and the model ends at %s."
            log.warning(message, origin, given, spec.columns[-1].name)
        shape = (len(self.labels.codes), *spec.input_shape)
        dtype = np.dtype(np.uint16 if spec.kind == "tokens" else np.float32)
        size = math.prod(shape) * dtype.itemsize
        check_fits_in_memory(f"Encoding {origin}", size, "Use fewer rows or columns.")
        encoded = np.zeros(shape, dtype)
        if spec.kind == "tokens":
            self._encode_tokens(spec.columns, encoded)
            return encoded
        ends = np.cumsum([feature_count(column) for column in spec.columns])
        for column, end in zip(spec.columns, ends, strict=True):
            self._encode_features(column, encoded[:, end - feature_count(column) : end])
        return encoded

    def _encode_features(self, column: Column, out: Tensor) -> None:
        if column.kind == "numeric":
            scores = self._z_scores(column)
            is_missing = np.isnan(scores)
            out[:, 0] = np.nan_to_num(scores)
            if column.flags_missing:
                out[:, 1] = is_missing
            elif is_missing.any():
                message = "%d missing numbers in %s count as the mean."
                log.warning(message, is_missing.sum(), column.name)
        elif column.kind == "categorical":
            values = Labels.of(self._texts(column.name), quiet=True)
            index = {category: i for i, category in enumerate(column.categories)}
            hot = np.array([index.get(value_key(name), -1) for name in values.names])[values.codes]
            is_known = hot >= 0
            out[is_known, hot[is_known]] = 1
            if not is_known.all():
                message = "%d rows have a rare or unknown value in %s, and share one code."
                log.warning(message, (~is_known).sum(), column.name)
        else:
            for row, text in zip(out, self._texts(column.name), strict=True):
                buckets = list({i % WORD_FEATURES for i in token_ids(words(text))})
                if buckets:
                    row[buckets] = len(buckets) ** -0.5

    def _encode_tokens(self, columns: Sequence[Column], out: Tensor) -> None:
        ordered = sorted(columns, key=lambda column: column.kind == "text")
        cut = 0
        for row, *parts in zip(out, *map(self._tokens, ordered), strict=True):
            ids = token_ids(token for part in parts for token in part)
            row[: len(ids)] = ids[: len(row)]
            cut += len(ids) > len(row)
        if cut:
            log.info("%d rows have over %d words, and only the first count.", cut, out.shape[1])

    def _tokens(self, column: Column) -> Iterator[list[str]]:
        if column.kind == "text":
            return map(words, self._texts(column.name))
        if column.kind == "numeric":
            steps = np.rint(2 * self._z_scores(column)) + 0.0  # Adding zero turns -0.0 into 0.0.
            return ([f"{column.name}={step}"] for step in steps)
        return ([f"{column.name}={value_key(text)}"] for text in self._texts(column.name))

    def _z_scores(self, column: Column) -> Tensor:
        scores: Tensor = (self._numbers(column.name) - column.mean) / column.scale
        far = np.flatnonzero(np.abs(scores) > 1e12)
        if len(far):
            place = self._place(far[0])
            raise DataError(f"{place}: the number in {column.name} is far out of its range.")
        return scores

    def _place(self, row: int) -> str:
        count = len(self._train.lines)
        return self._train.place(row) if row < count else self._files[1].place(row - count)

    def _summarise(self, name: str, rows: Tensor) -> ColumnSummary:
        for file in self._files[1:]:
            file.require(name, "the training table")
        kind = self._options.kinds.get(name) or self._train.guess_kind(name)
        guessed = name not in self._options.kinds
        if kind == "numeric":
            values = self._numbers(name)[rows]
            known = values[~np.isnan(values)]
            if len(known) < FEWEST_PER_CATEGORY:  # Their mean would give them away.
                return ColumnSummary(name=name, kind="empty")
            if np.abs(known).max() > 1e150:
                raise DataError(f"{self._train.origin}: the column {name} has numbers above 1e150.")
            steps = np.diff(self._train.numbers(name))
            return ColumnSummary(
                name=name,
                kind=kind,
                count=len(known),
                mean=float(known.mean()),
                variance=float(known.var()),
                has_missing=len(known) < len(values),
                counts_rows=guessed and len(steps) >= 20 and (steps == 1).all(),
            )
        if kind != "categorical":
            return ColumnSummary(name=name, kind=kind)
        found = Labels.of(self._texts(name), quiet=True)
        counts = np.bincount(found.codes[rows], minlength=len(found.names))
        with_unit = [value for value in found.names if _WITH_UNIT.fullmatch(value)]
        if guessed and len(with_unit) > max(len(counts) / 2, 5):
            log.warning("%s is read as categories. If it holds numbers, remove their unit.", name)
        fewest = FEWEST_AMONG_MANY if guessed and len(counts) > MANY_VALUES else FEWEST_PER_CATEGORY
        commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        kept = [value_key(found.names[i]) for i in commonest if counts[i] >= fewest]
        return ColumnSummary(name=name, kind=kind, categories=tuple(sorted(kept)))

    def _usual_label(self) -> str:
        found = [name for name in USUAL_LABELS if name in self._train.columns]
        if len(found) != 1:
            raise DataError(
                f"Say which column of {self._train.origin} holds the label, with label-column. "
                f"Its columns are {list_few(self._train.columns, 20)}.",
                public="the run must name the table's label-column",
            )
        log.info("%s: the label is in the column %s.", self._train.origin, found[0])
        return found[0]

    def _names_in(self, name: str, setting: str) -> Labels:
        for file in self._files:
            file.require(name, setting)
            for row, text in enumerate(file.texts(name)):
                if not text.strip():
                    place = file.place(row)
                    raise DataError(f"{place}: {name} is empty. Fill it in, or delete the row.")
        return Labels.of(self._texts(name))

    def _check_classes(self) -> None:
        names, codes = self.labels.names, self.labels.codes
        if len(names) > min(MAX_CLASSES, max(len(codes) / 2, 10)):
            raise DataError(
                f"{self._train.origin}: the column {self._label} has {len(names)} different values "
                f"in {len(codes)} rows, so it does not hold classes. Check label-column."
            )
        non_numbers = [name for name in names if value_order(name)[0]]
        lone_rows = np.flatnonzero(np.bincount(codes)[codes] == 1).tolist()
        for row in lone_rows:
            if len(names) > 2 and non_numbers == [names[codes[row]]]:
                problem = f"the label is {non_numbers[0]!r}, and all the others are numbers"
                raise DataError(f"{self._place(row)}: {problem}. Correct it, or delete the row.")
        if lone_rows:
            row, *others = lone_rows
            also = f", and so do {len(others)} others" if others else ""
            message = "%s: the label %r occurs only once%s."
            log.warning(message, self._place(row), names[codes[row]], also)

    def _texts(self, name: str) -> list[str]:
        return [text for file in self._files for text in file.texts(name)]

    def _numbers(self, name: str) -> Tensor:
        return np.concatenate([file.numbers(name) for file in self._files])
