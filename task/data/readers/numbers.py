"""Reads numbers that were written with a decimal point or a decimal comma."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import Tensor

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014", ".", "\\n")

_UNITS = r"^[$€£¥]\s*|\s*[%$€£¥]$"
_GAPS = "[ '\u00a0\u202f\u2019]"
_MARKS = {"point": (".", ","), "comma": (",", ".")}


def _pattern(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(({re.escape(group)}|{_GAPS})\d{{3}})+)"
    point = re.escape(decimal)
    return rf"^[+-]?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


class NumberColumn:
    """A column's cells, read as numbers with a decimal point and with a decimal comma."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        self.readings: dict[str, Tensor] = {}
        """The numbers under each convention, with NaN for a missing or unreadable cell."""
        if not pa.types.is_string(cells.type):
            typed = cells.cast(pa.float64(), safe=False).to_numpy()
            self.readings = dict.fromkeys(_MARKS, typed)
            self.is_missing: Tensor = np.isnan(typed)
            return
        text = pc.utf8_trim_whitespace(cells.fill_null(""))
        self.is_missing = pc.is_in(pc.utf8_lower(text), pa.array(MISSING)).to_numpy()
        text = pc.replace_substring(text, "\u2212", "-")
        text = pc.replace_substring_regex(text, r"^([+-])[$€£¥]", r"\1")
        text = pc.replace_substring_regex(text, _UNITS, "")
        for convention, (decimal, group) in _MARKS.items():
            valid = pc.if_else(pc.match_substring_regex(text, _pattern(decimal, group)), text, None)
            bare = pc.replace_substring_regex(valid, f"{re.escape(group)}|{_GAPS}|^\\+", "")
            numbers = pc.replace_substring(bare, decimal, ".").cast(pa.float64())
            self.readings[convention] = numbers.to_numpy()

    @property
    def looks_numeric(self) -> bool:
        """Whether most cells are numbers. The rest are then mistakes, and not categories."""
        readable = ~np.isnan(self.readings["point"]) | ~np.isnan(self.readings["comma"])
        return bool(readable.sum() > 0.5 * (~self.is_missing).sum())

    def faults(self, convention: str) -> Tensor:
        return np.flatnonzero(~np.isfinite(self.readings[convention]) & ~self.is_missing)

    def evidence(self) -> str | None:
        """Return the convention that reads more of the cells, if one does."""
        point, comma = (len(self.faults(convention)) for convention in _MARKS)
        if point == comma:
            return None
        return "point" if point < comma else "comma"

    def ambiguities(self) -> Tensor:
        """Return the rows, such as 1,234, that the conventions read differently."""
        return np.flatnonzero(np.abs(self.readings["point"] - self.readings["comma"]) > 0)
