"""One table, with named columns whose cells can be read as numbers or as text."""

import re
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from task.common import DataError, Tensor, column_key, list_few, suggestion
from task.data.agreement import ColumnKind
from task.data.readers.delimited import Cells, read_delimited, read_text
from task.data.readers.numbers import NumberColumn
from task.data.samples import ReadOptions, check_fits_in_memory
from task.data.tokens import UNSPACED

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq")
USUAL_LABELS = ("label", "labels", "class", "target")
UNNAMED = "(unnamed first column)"
MAX_COLUMNS = 5000
LIST_SEPARATOR = "\x1f"
NUMBER_ADVICE = (
    "Correct or empty the cell, or list the column in categorical-columns or ignore-columns."
)

_WORKING_COPIES = 4
_ID_NAME = re.compile(r"(.* )?(id|uuid|guid)|id .*")
_ROW_NAME = re.compile(r"index( level \d)?|idx|row( number)?|unnamed: 0|nr|no\.?|#")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){{1,2}}"
    rf"|\d\d?[ .-]+{_MONTH}[ ,-]+(\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})([ t,]+\d\d?:\d\d.{{0,20}})?",
    re.IGNORECASE,
)
_KIND_SAMPLE = 2000


def usual_labels(options: ReadOptions) -> tuple[str, ...]:
    return (*USUAL_LABELS, "event", "status") if options.time_column else USUAL_LABELS


class TableFile:
    header_advice = ""

    def __init__(self, origin: str, cells: Cells, options: ReadOptions) -> None:
        self.origin = origin
        self.lines = cells.lines
        self._delimiter = cells.delimiter
        self._decimal = options.decimal
        self._numbers: dict[str, NumberColumn] = {}
        names = [column_key(name) for name in cells.header]
        self._spellings = dict(zip(names, cells.header, strict=True))
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{origin} has {len(names)} columns, and the limit is {MAX_COLUMNS}.")
        if not cells.lines:
            raise DataError(f"{origin} has a header, but no rows.")
        self.columns: dict[str, pa.ChunkedArray] = {}
        for i, (name, column) in enumerate(zip(names, cells.columns, strict=True)):
            if name in self.columns:
                raise DataError(f"{origin}: two columns are called {cells.header[i].strip()!r}.")
            if name:
                self.columns[name] = column
            elif any(str(cell or "").strip() for cell in column.to_pylist()):
                if self.columns:
                    raise DataError(f"{origin}: column {i + 1} has values, but no name.")
                self.columns[UNNAMED] = column

    @classmethod
    def read(cls, path: Path, options: ReadOptions) -> Self:
        size = path.stat().st_size * _WORKING_COPIES
        check_fits_in_memory(f"Reading {path}", size, "Use a part of it.")
        if path.suffix.lower() in (".parquet", ".pq"):
            try:
                return cls.of_arrow(str(path), pyarrow.parquet.read_table(path), options)
            except pa.ArrowException as error:
                message = f"{path} is not a Parquet file that can be read: {error}"
                raise DataError(message) from error
        named = (options.label_column or "", *options.label_columns)
        labels = named if options.label_column else usual_labels(options)
        wanted = list(options.kinds if options.unlabelled else labels)
        return cls(str(path), read_delimited(path, wanted), options)

    @classmethod
    def of_arrow(cls, origin: str, table: pa.Table, options: ReadOptions) -> Self:
        rows = list(range(1, table.num_rows + 1))
        return cls(origin, Cells(table.column_names, table.columns, rows), options)

    @classmethod
    def of_lines(cls, path: Path, column: str) -> Self:
        """Read a file with one text on each line."""
        texts = re.split(r"\r\n?|\n", read_text(path))
        lines = {number: text for number, text in enumerate(texts, 1) if text.strip()}
        cells = [pa.chunked_array([list(lines.values())], pa.string())]
        return cls(str(path), Cells([column], cells, list(lines), "\n"), ReadOptions())

    def require(self, name: str, setting: str) -> None:
        if name not in self.columns:
            raise DataError(
                f"{self.origin} has no column {name!r}, which {setting} names."
                f"{suggestion(name, self.columns)} Its columns are {list_few(self.columns, 20)}.",
                public=f"its table has no column {name!r}, which {setting} names",
            )

    def place(self, row: int) -> str:
        return f"{self.origin}, {'line' if self._delimiter else 'row'} {self.lines[row]}"

    def holds_lists(self, name: str) -> bool:
        return isinstance(self.columns[name].type, pa.ListType | pa.LargeListType)

    def count_numbers(self, name: str) -> int:
        cells = self.cells(name)
        return len(np.unique(cells.readings[self._decimal or cells.evidence() or "point"]))

    def texts(self, name: str, *, lists: bool = False) -> list[str]:
        if lists and self.holds_lists(name):
            found = self.columns[name].to_pylist()
            return [LIST_SEPARATOR.join(map(str, items or ())) for items in found]
        return [text or "" for text in self._scalars(name).cast(pa.string()).to_pylist()]

    def cells(self, name: str) -> NumberColumn:
        if name not in self._numbers:
            self._numbers[name] = NumberColumn(self._scalars(name))
        return self._numbers[name]

    def numbers(self, name: str, advice: str = NUMBER_ADVICE) -> Tensor:
        """Return the column with NaN where it is empty, or name a cell that is no number."""
        column = self.cells(name)
        convention = self._decimal or column.evidence() or self._convention
        if convention is None and len(column.ambiguities()):
            cell = self._quote(name, column.ambiguities()[0])
            raise DataError(f"{cell} can be read in two ways. Set decimal to point or comma.")
        faults = column.faults(convention or "point")
        if len(faults):
            raise DataError(f"{self._quote(name, faults[0])} is not a finite number. {advice}")
        return column.readings[convention or "point"]

    def guess_kind(self, name: str) -> ColumnKind:
        cells = self.cells(name)
        if cells.is_missing.all():
            return "empty"
        spelling = self._spellings.get(name, name)
        in_words = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelling))  # As in CustomerID.
        counts_rows = _ROW_NAME.fullmatch(name) and len(set(self.texts(name))) == len(self.lines)
        is_measure = cells.looks_numeric and any((v % 1 > 0).any() for v in cells.readings.values())
        if name == UNNAMED or (not is_measure and (_ID_NAME.fullmatch(in_words) or counts_rows)):
            return "id"
        if cells.looks_numeric:
            return "numeric"
        texts = [text for text in self.texts(name) if text.strip()]
        texts = texts[:: len(texts) // _KIND_SAMPLE + 1]
        if sum(bool(_DATE.fullmatch(text.strip())) for text in texts) > len(texts) / 2:
            return "date"
        whole = " ".join(texts)
        mean_words = (len(whole.split()) + len(re.findall(f"[{UNSPACED}]", whole)) / 4) / len(texts)
        has_letters = sum(bool(re.search(r"[^\W\d]{2}", text)) for text in texts) > len(texts) / 2
        fewest_words = 2 if len(set(texts)) > len(texts) / 2 else 6  # Categories recur.
        return "text" if has_letters and mean_words >= fewest_words else "categorical"

    def _quote(self, name: str, row: int) -> str:
        return f"{self.place(row)}: {self.texts(name)[row]!r} in the column {name}"

    @cached_property
    def _convention(self) -> str | None:
        """Decide for the columns whose own cells leave it open, by the rest of the file."""
        texts = [name for name, column in self.columns.items() if pa.types.is_string(column.type)]
        numeric = [name for name in texts if self.cells(name).looks_numeric]
        votes = {self.cells(name).evidence() for name in numeric} - {None}
        if len(votes) == 1:
            return votes.pop()
        if votes or self._delimiter != ",":
            return None
        # Where commas part the cells and no number has one, a point is a decimal point.
        has_comma = (pc.any(pc.match_substring(self.columns[n], ",")).as_py() for n in numeric)
        return None if any(has_comma) else "point"

    def _scalars(self, name: str) -> pa.ChunkedArray:
        column = self.columns[name]
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_integer(column.type):
            return column
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
            return pc.if_else(pc.is_nan(column), None, column)
        try:
            return column.cast(pa.string())
        except pa.ArrowException:
            problem = f"the column {name} holds {column.type}, which is neither numbers nor text"
            raise DataError(f"{self.origin}: {problem}. List it in ignore-columns.") from None
