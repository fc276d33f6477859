"""Finds a table's header among its first rows, or fits `column-names` to a table without one."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import dropwhile
from statistics import mode
from typing import NamedTuple

from task.common import DataError, column_key, log
from task.data.readers.cells import Cells, NumberedRow, collect
from task.data.samples import ReadOptions

SEARCH_ROWS = 50

_USUAL_LABELS = ("label", "labels", "class", "target")
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*\s*")

Starts = Mapping[str | None, Sequence[NumberedRow]]
"""A table's first rows as each delimiter parts them. A spreadsheet's are under `None`."""


class Header(NamedTuple):
    names: list[str]
    delimiter: str | None
    line: int
    """0 if the file has none."""
    is_known: bool = True

    def collect(self, origin: str, rows: Iterator[NumberedRow]) -> Cells:
        """Store those of the file's `rows` that are below it."""
        below = dropwhile(lambda row: row[0] <= self.line, rows)
        cells = collect(origin, self.names, below, self.delimiter)
        return cells._replace(has_known_header=self.is_known)


def usual_labels(options: ReadOptions) -> tuple[str, ...]:
    return (*_USUAL_LABELS, "event", "status") if options.time_column else _USUAL_LABELS


def target_columns(options: ReadOptions, names: Collection[str]) -> set[str]:
    """Return those of `names` that hold a label or a time."""
    labels = (options.label_column,) if options.label_column else usual_labels(options)
    if options.label_columns and options.label_column not in names:
        labels = options.label_columns
    return {name for name in (*labels, options.time_column) if name and name in names}


def find_header(origin: str, starts: Starts, options: ReadOptions) -> Header:
    if not any(starts.values()):
        raise DataError(f"{origin} is empty.")
    if options.column_names:
        given = set(map(column_key, options.column_names))
        header = _best_row(starts, given)
        own = set(map(column_key, header.names)) - {""}
        if len(own & given) < max(min(2, len(own)), len(own) / 2):
            return _given_header(origin, starts, options)
        log.info("%s has a header of its own, which is used instead of column-names.", origin)
    else:
        cells = {cell for rows in starts.values() for _, row in rows for cell in row}
        wanted = target_columns(options, set(map(column_key, cells)))
        header = _best_row(starts, wanted.union(options.kinds if options.unlabelled else ()))
    if starts[header.delimiter][0][0] < header.line:
        unit = "line" if header.delimiter else "row"
        message = "%s: the header is on %s %d, and the %ss above it are skipped."
        log.info(message, origin, unit, header.line, unit)
    return header


def _best_row(starts: Starts, wanted: set[str]) -> Header:
    """Return the row that names the most of `wanted`. With no match, the first widest row."""
    candidates = []
    for delimiter, numbered in starts.items():
        rows = [row for _, row in numbered]
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        named = {cell for cell in set().union(*rows) if column_key(cell) in wanted}
        places = [{j for j, cell in enumerate(row) if cell in named} for row in rows]
        matches = [len({column_key(cell) for cell in row if cell in named}) for row in rows]
        for i, (line, row) in enumerate(numbered):
            rank: tuple[int, ...] = (False, widths[i], -line)
            if matches[i]:
                # A title may name the label too, but has another width than the row below it, or
                # is followed by the real header.
                below = min(i + 1, len(rows) - 1)
                has_index = not row[0].strip()
                fits = widths[below] - has_index <= widths[i] <= len(rows[below])
                is_last = below == i or matches[below] < matches[i]
                is_last = is_last or _is_value_below(rows[i:], places[i:])
                rank = (True, fits, widths[i] > 1, is_last, matches[i], -line, widths[i])
            candidates.append((rank, row, delimiter, line))
    rank, row, delimiter, line = max(candidates, key=lambda candidate: candidate[0])
    width = max(i for i, name in enumerate(row) if name.strip()) + 1
    return Header(row[:width], delimiter, line, bool(rank[0]))


def _is_value_below(rows: Sequence[list[str]], places: Sequence[set[int]]) -> bool:
    """Whether the second row repeats a name of the first as a value: spam, in the column spam."""
    shared = places[0] & places[1]
    numbers = [sum(bool(_NUMBER.fullmatch(cell)) for cell in row) for row in rows[:2]]
    holders = {tuple(row) for row, own in zip(rows, places, strict=True) if own & shared}
    return bool(shared) and (numbers[1] > numbers[0] or len(holders) > 2)


def _given_header(origin: str, starts: Starts, options: ReadOptions) -> Header:
    forms = [list(options.column_names)]
    if options.unlabelled:
        targets = target_columns(options, set(map(column_key, options.column_names)))
        forms.append([name for name in options.column_names if column_key(name) not in targets])
    found = {delimiter: [row for _, row in rows] for delimiter, rows in starts.items() if rows}
    widths = {delimiter: mode(map(len, rows)) for delimiter, rows in found.items()}
    for names in filter(None, forms):
        for delimiter, rows in found.items():
            too_long = sum(bool("".join(row[len(names) :]).strip()) for row in rows)
            is_parted = widths[delimiter] > 1 or max(widths.values()) == 1
            if len(names) <= widths[delimiter] and too_long <= len(rows) / 2 and is_parted:
                return Header(names, delimiter, 0)
    problem = f"column-names lists {len(forms[0])} names"
    cells = f"rows have {max(widths.values())} cells"
    raise DataError(
        f"{origin}: {problem}, but its {cells}. List every column, in the file's order.",
        public=f"{problem}, but its table's {cells}",
    )
