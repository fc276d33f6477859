"""Tables as samples: summarises the columns, and encodes the rows."""

import re
from collections.abc import Iterator, Sequence
from typing import SupportsInt

import numpy as np

from task.common.errors import DataError
from task.common.log import log
from task.common.names import list_few, value_key, value_order
from task.common.storage import Tensor
from task.data.agreement import ColumnSummary, Summary, feature_count
from task.data.readers.column_kinds import guess_kind
from task.data.readers.table_file import USUAL_LABELS, TableFile
from task.data.samples import Labels, ReadOptions, Samples, check_fits_in_memory, expect_kind
from task.data.spec import MAX_CLASSES, Column, DataSpec
from task.data.tokens import WORD_FEATURES, token_ids, words

MAX_CATEGORIES = 100
# A rarer value could point at a person, and there is little to learn from it.
FEWEST_PER_CATEGORY = 3
# Names and record numbers recur too, but there are many of them, each on a few rows.
MANY_VALUES = FEWEST_AMONG_MANY = 20

_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]* ?[^\d\s]{1,6}")


class Table(Samples):
    """One table, or a training table followed by a test table."""

    def __init__(
        self, files: Sequence[TableFile], options: ReadOptions, *, positional: bool = False
    ) -> None:
        """`positional` columns have no names of their own, so an extra one is suspect."""
        self._files, self._options, self._positional = files, options, positional
        sizes = [len(file.lines) for file in files]
        if len(files) > 1:
            self.is_test = np.arange(sum(sizes)) >= sizes[0]
        self.labels = Labels(("",), np.zeros(sum(sizes), np.int64))
        self._label = None if options.unlabelled else options.label_column or self._usual_label()
        if self._label:
            self.labels = self._names_in(self._label, "label-column")
            self._check_classes(self._label)
        if options.client_column:
            self.owners = self._names_in(options.client_column, "client-column")

    def describe_rows(self) -> list[str]:
        return [str(line) for file in self._files for line in file.lines]

    def summarise(self, train_rows: Tensor) -> Summary:
        first, options = self._files[0], self._options
        for name, kind in options.kinds.items():
            first.require(name, f"{kind}-columns")
        if absent := [name for name in options.ignore_columns if name not in first.columns]:
            log.warning(
                "%s has no column %s, which ignore-columns names.", first.origin, list_few(absent)
            )
        taken = {self._label, options.client_column, *options.ignore_columns}
        columns = [self._summarise(name, train_rows) for name in first.columns if name not in taken]
        if gaps := [column.name for column in columns if column.has_missing]:
            log.info(
                "%s: missing numbers count as the mean, and are flagged, in %s.",
                first.origin,
                list_few(gaps),
            )
        return Summary(kind="table", classes=self.labels.names, columns=tuple(columns))

    def encode(self, spec: DataSpec) -> Tensor:
        expect_kind(spec, "a table", "features", "tokens")
        for file in self._files:
            if lacking := [c.name for c in spec.columns if c.name not in file.columns]:
                reason = f"lacks the columns {list_few(lacking)}"
                raise DataError(f"{file.origin} {reason}.", public=f"its table {reason}")
        width_given = len(self._files[0].columns) - 1
        if self._positional and f"x{width_given - 1:04d}" > spec.columns[-1].name:
            log.warning(
                "%s has %d columns, and the model ends at %s.",
                self._files[0].origin,
                width_given,
                spec.columns[-1].name,
            )
        count, [width] = len(self.labels.codes), spec.input_shape
        dtype = np.dtype(np.uint16 if spec.kind == "tokens" else np.float32)
        size = count * width * dtype.itemsize
        check_fits_in_memory(
            f"Encoding {self._files[0].origin}", size, "Use fewer rows or columns."
        )
        encoded = np.zeros((count, width), dtype)
        if spec.kind == "tokens":
            self._encode_tokens(spec.columns, encoded)
            return encoded
        start = 0
        for column in spec.columns:
            self._encode_features(
                column, encoded[:, start : (start := start + feature_count(column))]
            )
        return encoded

    def _encode_features(self, column: Column, out: Tensor) -> None:
        if column.kind == "numeric":
            scores = self._scores(column)
            out[:, 0] = np.nan_to_num(scores)
            out[:, 1:] = np.isnan(scores)[:, np.newaxis]
            if not column.flags_missing and (gaps := np.isnan(scores).sum()):
                log.warning("%d missing numbers in %s count as the mean.", gaps, column.name)
        elif column.kind == "categorical":
            values = Labels.of(self._texts(column.name), quiet=True)
            place = {category: i for i, category in enumerate(column.categories)}
            hot = np.array([place.get(value_key(name), -1) for name in values.names])[values.codes]
            out[hot >= 0, hot[hot >= 0]] = 1
            if others := (hot < 0).sum():
                log.warning(
                    "%d rows have a rare or unknown value in %s, and share one code.",
                    others,
                    column.name,
                )
        else:
            for row, text in zip(out, self._texts(column.name), strict=True):
                if buckets := list({i % WORD_FEATURES for i in token_ids(words(text))}):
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
            return ([f"{column.name}={step + 0.0}"] for step in np.rint(2 * self._scores(column)))
        return ([f"{column.name}={value_key(text)}"] for text in self._texts(column.name))

    def _scores(self, column: Column) -> Tensor:
        scores: Tensor = (self._numbers(column.name) - column.mean) / column.scale
        if len(far := np.flatnonzero(np.abs(scores) > 1e12)):
            raise DataError(
                f"{self._place(far[0])}: the number in {column.name} is far out of its range."
            )
        return scores

    def _place(self, index: SupportsInt) -> str:
        row, first = int(index), len(self._files[0].lines)
        return self._files[0].place(row) if row < first else self._files[1].place(row - first)

    def _summarise(self, name: str, rows: Tensor) -> ColumnSummary:
        for file in self._files[1:]:
            file.require(name, "the training table")
        kind = self._options.kinds.get(name) or guess_kind(self._files[0], name)
        if kind == "numeric":
            values = self._numbers(name)[rows]
            known = values[~np.isnan(values)]
            if len(known) < FEWEST_PER_CATEGORY:  # Their mean would give them away.
                return ColumnSummary(name=name, kind="empty")
            if np.abs(known).max() > 1e150:
                raise DataError(
                    f"{self._files[0].origin}: the column {name} has numbers above 1e150."
                )
            steps = np.diff(self._files[0].numbers(name))
            return ColumnSummary(
                name=name,
                kind=kind,
                count=len(known),
                mean=float(known.mean()),
                variance=float(known.var()),
                has_missing=len(known) < len(values),
                counts_rows=name not in self._options.kinds
                and len(steps) >= 20
                and (steps == 1).all(),
            )
        if kind != "categorical":
            return ColumnSummary(name=name, kind=kind)
        found = Labels.of(self._texts(name), quiet=True)
        counts = np.bincount(found.codes[rows], minlength=len(found.names))
        guessed = name not in self._options.kinds
        if guessed and sum(bool(_WITH_UNIT.fullmatch(v)) for v in found.names) > max(
            len(counts) / 2, 5
        ):
            log.warning("%s is read as categories. If it holds numbers, remove their unit.", name)
        fewest = FEWEST_AMONG_MANY if guessed and len(counts) > MANY_VALUES else FEWEST_PER_CATEGORY
        commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        kept = [value_key(found.names[i]) for i in commonest if counts[i] >= fewest]
        return ColumnSummary(name=name, kind=kind, categories=tuple(sorted(kept)))

    def _usual_label(self) -> str:
        first = self._files[0]
        found = [name for name in USUAL_LABELS if name in first.columns]
        if len(found) != 1:
            raise DataError(
                f"Say which column of {first.origin} holds the label, with label-column. "
                f"Its columns are {list_few(first.columns, 20)}.",
                public="the run must name the table's label-column",
            )
        log.info("%s: the label is in the column %s.", first.origin, found[0])
        return found[0]

    def _names_in(self, name: str, setting: str) -> Labels:
        for file in self._files:
            file.require(name, setting)
            for row, text in enumerate(file.texts(name)):
                if not text.strip():
                    raise DataError(
                        f"{file.place(row)}: {name} is empty. Fill it in, or delete the row."
                    )
        return Labels.of(self._texts(name))

    def _check_classes(self, label: str) -> None:
        classes, rows = len(self.labels.names), len(self.labels.codes)
        if classes > min(MAX_CLASSES, max(rows / 2, 10)):
            raise DataError(
                f"{self._files[0].origin}: the column {label} has {classes} different values in "
                f"{rows} rows, so it does not hold classes. Check label-column."
            )
        names, codes = self.labels.names, self.labels.codes
        worded = [name for name in names if value_order(name)[0]]
        lone = np.flatnonzero(np.bincount(codes)[codes] == 1)
        if strays := [row for row in lone if [names[codes[row]]] == worded and classes > 2]:
            raise DataError(
                f"{self._place(strays[0])}: the label is {worded[0]!r}, and all the others are "
                "numbers. Correct it, or delete the row."
            )
        if len(lone):
            others = f", and so do {len(lone) - 1} others" if len(lone) > 1 else ""
            log.warning(
                "%s: the label %r occurs only once%s.",
                self._place(lone[0]),
                names[codes[lone[0]]],
                others,
            )

    def _texts(self, name: str) -> list[str]:
        return [text for file in self._files for text in file.texts(name)]

    def _numbers(self, name: str) -> Tensor:
        return np.concatenate([file.numbers(name) for file in self._files])
