"""Leaves out the rows of a table that sum up the others."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import list_few, log
from task.data.readers.column_kinds import count_distinct, guess_kind
from task.data.readers.table_file import TableFile

_WORDS = (
    r"(grand |overall |column )?(totals?|sums?|means?|averages?|avg|medians?)|overall"
    r"|sub[ -]?totals?\b.*|\S+ total|total (général|general|geral|patients|rows)"
    r"|(gesamt|zwischen)?summe|(ins)?gesamt|mittelwert|somme|moyenne|totale|totaal|totalt|summa"
    r"|durchschnitt|media|promedio|średnia|suma|razem|celkem|összesen|toplam|итого|всего|合计|总计|合計|総計|합계"
)
# Max is also a name, so these count only among the last rows, beside one of the words above.
_STATISTICS = r"sd|se|st(an)?d(ard)?\.? ?(dev(iation)?)?|stdev|variance|(min|max)(imum)?|count|n"
_COLUMNS_SEARCHED = 3
_LAST_ROWS, _MOST_STATISTICS = 5, 10


def leave_out_totals(file: TableFile) -> None:
    """Drop the rows that are headed Total or the like, and one that holds its columns' sums."""
    for find in (_headed_rows, _summing_rows):
        rows = find(file)
        if 0 < len(rows) < len(file.lines):
            lines = list_few([file.lines[row] for row in rows])
            message = "%s, %s %s: this sums up other rows, and is left out."
            log.warning(message, file.origin, file.unit + "s" * (len(rows) > 1), lines)
            file.drop_rows(rows)


def _headed_rows(file: TableFile) -> list[int]:
    rows: set[int] = set()
    for name in file.every_name()[:_COLUMNS_SEARCHED]:
        found = _headed_by(file, name, _WORDS)
        if not found or len(found) > len(file.lines) / 2:
            continue
        kind = guess_kind(file, name)
        names_rows = kind == "categorical" and count_distinct(file, name) > len(file.lines) / 2
        # Among categories or texts, "total" or "average" can be a row's own value.
        if kind in ("id", "numeric", "date") or names_rows:
            rows.update(found)
            block = len(file.lines) - _MOST_STATISTICS
            if found[-1] >= block:
                rows.update(row for row in _headed_by(file, name, _STATISTICS) if row >= block)
        elif kind == "categorical" and found[0] >= len(file.lines) - _LAST_ROWS:
            rows.update(row for row in found if _has_odd_cell(file, row))
    return sorted(rows)


def _headed_by(file: TableFile, name: str, words: str) -> list[int]:
    heading = rf"^\s*({words})\s*[:.]?\s*(\(.*\))?\s*$"
    chunks = file.text_chunks(name)
    marks = [pc.match_substring_regex(chunk, heading, ignore_case=True) for chunk in chunks]
    return [int(row) for row in np.flatnonzero(pa.chunked_array(marks).to_numpy())]


def _has_odd_cell(file: TableFile, row: int) -> bool:
    """Whether the row has the only fraction in a column, as a mean has, or its only gap."""
    for name in file.every_name():
        if file.facts(name).looks_numeric:
            numbers = file.readable_numbers(name)
            is_odd = numbers != np.floor(numbers)
            if is_odd[row] and not is_odd[:-_LAST_ROWS].any():
                return True
    return False


def _summing_rows(file: TableFile) -> list[int]:
    """Find a row at either end whose numbers are the sums of all the other rows'."""
    count = len(file.lines)
    votes: Counter[int] = Counter()
    for name in file.every_name():
        facts = file.facts(name)
        if not facts.looks_numeric:
            continue
        sums = facts.sums[file.convention_of(name)]
        is_at_an_end = sums.row == 0 or sums.row >= count - _LAST_ROWS
        if is_at_an_end and sums.non_zero > max(4, count / 4):
            others = sums.total - sums.largest
            # One column decides alone only if chance is ruled out. Sums may have been rounded.
            is_exact = sums.non_zero > 10 and math.isclose(sums.largest, others, rel_tol=1e-5)
            votes[sums.row] += is_exact + math.isclose(sums.largest, others, rel_tol=5e-3)
    return sorted(row for row, number in votes.items() if number >= 2)
