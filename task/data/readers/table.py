"""Tables as samples: summarises the columns, and encodes the rows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from task.common import DataError, Tensor, log
from task.common.names import list_few, tidy, value_key
from task.data.agreement import feature_count
from task.data.readers.cells import plain_allocator
from task.data.readers.column_summary import ReadColumn, read_column
from task.data.readers.label_columns import names_in, read_targets
from task.data.readers.leaks import LeakFinder
from task.data.readers.rows import Rows
from task.data.readers.table_file import TableFile
from task.data.readers.ties import read_ties
from task.data.samples import NO_ROWS, ReadOptions, Samples, check_fits_in_memory, expect_kind
from task.data.spec import Column, DataSpec
from task.data.summary import ColumnSummary, Summary
from task.data.tokens import WORD_FEATURES, token_ids, words

# For a row's target, its place in the split, and the one column that is being worked on.
_BYTES_PER_ROW = 100


class Table(Samples):
    """One table, or a training table followed by a test table."""

    @plain_allocator()
    def __init__(
        self, files: Sequence[TableFile], options: ReadOptions, *, positional: bool = False
    ) -> None:
        """`positional` columns are known only by their order, so extra ones are warned of."""
        self.rows = self._rows = Rows(files)
        self._files = files
        self._train = files[0]
        self._options = options
        self._positional = positional
        self._blank: set[str] = set()
        self.is_test = self._rows.is_test()
        self.goal = read_targets(self._rows, options)
        self.labels = self.goal.strata
        if options.client_column:
            self._rows.require(options.client_column, "client-column")
            self.owners = names_in(self._rows, options.client_column)
        self.groups, self.times = read_ties(self._rows, options)

    def describe_rows(self) -> list[str]:
        return [str(line) for file in self._files for line in file.lines]

    def targets(self, spec: DataSpec) -> Tensor:
        return self.goal.encode(spec)

    def target_of(self, rows: Tensor) -> ColumnSummary | None:
        return self.goal.facts(rows, self._options.fewest_rows).get("target")

    def class_counts(self, rows: Tensor) -> dict[str, int]:
        return self.goal.counts(rows)

    @plain_allocator()
    def summarise(self, train_rows: Tensor, test_rows: Tensor = NO_ROWS) -> Summary:
        train, options = self._train, self._options
        for name, kind in options.kinds.items():
            if options.absent_columns == "refuse":
                train.require(name, f"{kind}-columns")
        absent = [name for name in options.ignore_columns if name not in train.columns]
        if absent:
            message = "%s has no column %s, which ignore-columns names."
            log.warning(message, train.origin, list_few(absent))
        leaks = LeakFinder(self.goal, self.groups, train_rows, test_rows, options.fewest_rows)
        columns = tuple(leaks.take(own, own.summarise(train_rows)) for own in self._inputs())
        facts = self.goal.facts(train_rows, options.fewest_rows)
        return Summary(kind="table", columns=columns, duplicates=leaks.duplicates(), **facts)

    @plain_allocator()
    def columns_of(self, parts: Sequence[Tensor]) -> list[tuple[ColumnSummary, ...]]:
        found = [list(map(column.summarise, parts)) for column in self._inputs(quiet=True)]
        return [tuple(column[part] for column in found) for part in range(len(parts))]

    def _inputs(self, *, quiet: bool = False) -> Iterator[ReadColumn]:
        options = self._options
        taken = {*self.goal.columns, options.client_column, *options.ignore_columns}
        taken |= {options.group_column, options.order_column} - options.kinds.keys()
        for name in self._train.columns:
            if name not in taken and name not in self._blank:
                kind = options.kinds.get(name)
                yield read_column(self._rows, name, kind, options.fewest_rows, quiet=quiet)

    @plain_allocator()
    def encode(self, spec: DataSpec) -> Tensor:
        expect_kind(spec, "a table", "features", "tokens")
        for file in self._files:
            lacking = [column.name for column in spec.columns if column.name not in file.columns]
            may_lack = self._options.absent_columns == "missing"
            if lacking and (not may_lack or len(lacking) == len(spec.columns)):
                reason = f"lacks the columns {list_few(lacking)}"
                message = f"{file.origin} {reason}.{file.header_advice}"
                raise DataError(message, public=f"its table {reason}")
            for name in lacking:
                file.add_blank(name)
                self._blank.add(name)
        origin = self._train.origin
        given = len(self._train.columns)
        if self._positional and f"x{given - 1:04d}" > spec.columns[-1].name:
            message = "%s has %d columns, and the model ends at %s."
            log.warning(message, origin, given, spec.columns[-1].name)
        if spec.tokenizer:
            from task.data.subwords import encode_texts

            return encode_texts(spec, self._sentences(spec.columns))
        shape = (len(self.labels.codes), *spec.input_shape)
        dtype = np.dtype(np.uint16 if spec.kind == "tokens" else np.float32)
        size = math.prod(shape) * dtype.itemsize + _BYTES_PER_ROW * len(self._rows)
        check_fits_in_memory(f"Encoding {origin}", size, "Use fewer rows or columns.")
        encoded = np.zeros(shape, dtype)
        if spec.kind == "tokens":
            self._encode_tokens(spec.columns, encoded)
            return encoded
        ends = np.cumsum([feature_count(column) for column in spec.columns])
        for column, end in zip(spec.columns, ends, strict=True):
            self._encode_features(column, encoded[:, end - feature_count(column) : end])
        return encoded

    def _sentences(self, columns: Sequence[Column]) -> list[str]:
        """Write each row as one text, for a pretrained tokenizer."""
        ordered = sorted(columns, key=lambda column: column.kind == "text")
        rows = zip(*map(self._phrases, ordered), strict=True)
        return [" ".join(filter(None, parts)) for parts in rows]

    def _phrases(self, column: Column) -> Iterator[str]:
        if column.kind == "text":
            return self._rows.texts(column.name)
        values: Iterator[str] = map(tidy, self._rows.texts(column.name))
        if column.kind == "numeric":  # Every site then writes a number the same way.
            values = ("" if math.isnan(n) else f"{n:.12g}" for n in self._rows.numbers(column.name))
        return (value and f"{column.name}: {value}." for value in values)

    def _encode_features(self, column: Column, out: Tensor) -> None:
        if column.kind == "numeric":
            scores = self._z_scores(column)
            is_missing = np.isnan(scores)
            scores[is_missing] = 0
            out[:, 0] = scores
            if column.flags_missing:
                out[:, 1] = is_missing
            elif is_missing.any():
                message = "%d missing numbers in %s count as the mean."
                log.warning(message, is_missing.sum(), column.name)
        elif column.kind == "categorical":
            index = {category: i for i, category in enumerate(column.categories)}
            hot = self._rows.recoded(
                column.name, lambda text: index.get(value_key(text), -1), pa.int32()
            ).to_numpy()
            is_known = hot >= 0
            out[is_known, hot[is_known]] = 1
            if not is_known.all() and column.name not in self._blank:
                message = "%s has a rare or unknown value in %d of %d rows. These share one code."
                log.warning(message, column.name, (~is_known).sum(), len(hot))
        else:
            for row, text in zip(out, self._rows.texts(column.name), strict=True):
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
            return map(words, self._rows.texts(column.name))
        if column.kind == "numeric":
            steps = np.rint(2 * self._z_scores(column)) + 0.0  # Adding zero turns -0.0 into 0.0.
            return ([f"{column.name}={step}"] for step in steps)
        return ([f"{column.name}={value_key(text)}"] for text in self._rows.texts(column.name))

    def _z_scores(self, column: Column) -> Tensor:
        scores = self._rows.numbers(column.name)
        scores -= column.mean
        scores /= column.scale
        far = np.flatnonzero((scores > 1e12) | (scores < -1e12))
        if len(far):
            place = self._rows.place(far[0])
            raise DataError(f"{place}: the number in {column.name} is far out of its range.")
        return scores
