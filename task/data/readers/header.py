"""Finds a table's header among its first rows, or fits `column-names` to a table without one."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import dropwhile, pairwise
from statistics import mode
from typing import NamedTuple

from task.common import DataError, column_key, log
from task.data.readers.cells import Cells, NumberedRow, collect
from task.data.readers.dates import DATE
from task.data.readers.numbers import MISSING
from task.data.samples import ReadOptions

SEARCH_ROWS = 50

_USUAL_LABELS = ("label", "labels", "class", "target")
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*\s*")
_DIGITS = re.compile(r"\d")
_ROW_COUNT = re.compile(r"\W*\d[\d,.]* (rows?|records?|row\(s\))\b.*", re.IGNORECASE)

Starts = Mapping[str | None, Sequence[NumberedRow]]
"""A table's first rows as each delimiter parts them. A spreadsheet's are under `None`."""


class Header(NamedTuple):
    names: list[str]
    delimiter: str | None
    line: int
    """0 if the file has none."""
    is_known: bool = True

    def collect(self, origin: str, rows: Iterator[NumberedRow], options: ReadOptions) -> Cells:
        """Store those of the file's `rows` that are below it."""
        below: Iterator[NumberedRow] = dropwhile(lambda row: row[0] <= self.line, rows)
        if options.revision > 1 and len(self.names) > 1:
            below = self._without_footer(origin, below, options)
        cells = collect(origin, self.names, below, self.delimiter)
        return cells._replace(has_known_header=self.is_known)

    def _without_footer(
        self, origin: str, rows: Iterator[NumberedRow], options: ReadOptions
    ) -> Iterator[NumberedRow]:
        """Leave out the last lines, if they are only a count of the rows or a remark."""
        # Otherwise a remark cannot be told from a text that lacks its label.
        may_remark = len(self.names) > 2 and not options.unlabelled
        waiting: list[NumberedRow] = []
        for row in rows:
            first, *others = row[1]
            is_alone = not any(map(str.strip, others))
            if is_alone and (_ROW_COUNT.fullmatch(first) or (may_remark and " " in first.strip())):
                waiting.append(row)
                continue
            yield from waiting
            waiting.clear()
            yield row
        if waiting:
            unit = "line" if self.delimiter else "row"
            log.warning(
                "%s, %s %d: a footer starts here, and is left out.", origin, unit, waiting[0][0]
            )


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
        names_inputs = header.is_known and options.unlabelled and options.kinds
        if options.revision > 1 and not names_inputs and _is_data(header, starts, wanted):
            problem = "has a row that looks like data in place of a header"
            advice = "If the file has no header, give its columns' names with column-names"
            raise DataError(
                f"{origin} {problem}. {advice}.", public=f"its table {problem}. {advice}"
            )
    if starts[header.delimiter][0][0] < header.line:
        unit = "line" if header.delimiter else "row"
        message = "%s: the header is on %s %d, and the %ss above it are skipped."
        log.info(message, origin, unit, header.line, unit)
    return header


def _is_data(header: Header, starts: Starts, targets: Collection[str]) -> bool:
    """Whether more of the header's cells resemble the cells in their columns than stand out."""
    names = [name.strip() for name in header.names]
    others = [[cell.strip() for cell in row[: len(names)]] for _, row in starts[header.delimiter]]
    others = [row for row in others if len(row) == len(names) and row != names]
    votes = [_resemblance(name, cells) for name, *cells in zip(names, *others, strict=True)]
    for key, vote in zip(map(column_key, names), votes, strict=True):
        if key in targets and (vote < 0 or (vote == 0 and key in _USUAL_LABELS)):
            return False  # That cell can only be a name.
    # Columns may be called by years, wavelengths or their positions, which then rise.
    numbers = [float(name) for name in names if re.fullmatch(r"\d+(\.\d+)?", name)]
    steps = {round(after - before, 6) for before, after in pairwise(numbers)}
    is_series = steps == {1} or (len(numbers) > 2 and len(steps) == 1 and 0 not in steps)
    is_series = is_series or (len(numbers) > 5 and (min(steps) > 0 or max(steps) < 0))
    if is_series:
        votes = [
            min(v, 0) if _NUMBER.fullmatch(n) else v for n, v in zip(names, votes, strict=True)
        ]
    return sum(votes) >= 2


def _resemblance(name: str, cells: Sequence[str]) -> int:
    """Return 2 for a cell that is surely like those below, 1 if it may be, and -2 if it is not."""
    present = [cell for cell in cells if cell.lower() not in MISSING]
    if not present or name.lower() in MISSING:
        return 0
    for form in (DATE, _NUMBER):
        if sum(bool(form.fullmatch(cell)) for cell in present) > len(present) / 2:
            return 2 if form.fullmatch(name) else -2
    shape = _DIGITS.sub("0", name)
    alike = sum(_DIGITS.sub("0", cell) == shape for cell in present)
    # A word may well head a column that holds it, as spam does.
    return int(name in present or ("0" in shape and alike > len(present) / 2))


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
