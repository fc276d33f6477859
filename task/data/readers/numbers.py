"""Reads numbers that were written with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from task.common import Tensor

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014", ".", "\\n")

_UNITS = r"^[$€£¥]\s*|\s*[%$€£¥]$"
_LIMIT = "^([<>]=?|[≤≥]) *"
_GAPS = "[ '\u00a0\u202f\u2019]"
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_PLAIN = r"^-?\d+(\.\d+)?$"
_PLAIN_THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}$"
_WORD = "[A-Za-z]{5}"  # Longer than any mark for a missing number.
_OTHER_DIGITS = r"[^\P{Nd}0-9]|^[\x{ff01}-\x{ff5e}]+$"


def _pattern(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(({re.escape(group)}|{_GAPS})\d{{3}})+)"
    point = re.escape(decimal)
    return rf"^[+-]?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


@cache
def _to_ascii() -> dict[int, str]:
    """Map full-width forms and other scripts' digits. NFKC would also turn 10² into 102."""
    digits = {c: str(unicodedata.decimal(chr(c))) for c in range(0x10000) if chr(c).isdecimal()}
    wide = {c: unicodedata.normalize("NFKC", chr(c)) for c in (*range(0xFF01, 0xFF5F), 0xFFE5)}
    return digits | wide | {0x3000: " ", 0x066B: "."}


def _floats(cells: pa.Array) -> Tensor:
    numbers: Tensor = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers


def _mask(found: pa.Array) -> Tensor:
    mask: Tensor = found.to_numpy(zero_copy_only=False)
    return mask


class Readings:
    """Some cells of a column, which can be read with a decimal point or with a decimal comma."""

    def __init__(self, cells: pa.Array) -> None:
        self._typed = None if pa.types.is_string(cells.type) else _floats(cells)
        self.has_comma = False
        self.is_limit = np.zeros(len(cells), bool)
        """Whether a cell is a laboratory's "below" or "above", such as <0.1."""
        if self._typed is not None:
            self.is_missing: Tensor = np.isnan(self._typed)
            return
        cells = cells.fill_null("") if cells.null_count else cells
        # Most cells are plain numbers or words, and are spared the slow steps.
        is_plain = pc.match_substring_regex(cells, _PLAIN)
        self._is_plain, self._plain = _mask(is_plain), cells
        self.is_missing = np.zeros(len(cells), bool)
        self._others = None
        if self._is_plain.all():
            return
        self.has_comma = pc.any(pc.match_substring(cells, ",")).as_py()
        self._is_other = ~self._is_plain & ~_mask(pc.match_substring_regex(cells, _WORD))
        self._plain, text = cells.filter(is_plain), cells.filter(self._is_other)
        if pc.any(pc.match_substring_regex(text, _OTHER_DIGITS)).as_py():
            text = pa.array([cell.translate(_to_ascii()) for cell in text.to_pylist()])
        text = pc.utf8_trim_whitespace(text)
        self.is_missing[self._is_other] = _mask(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)))
        self.is_limit[self._is_other] = _mask(pc.match_substring_regex(text, _LIMIT))
        text = pc.replace_substring(pc.replace_substring_regex(text, _LIMIT, ""), "\u2212", "-")
        text = pc.replace_substring_regex(text, r"^([+-])[$€£¥]", r"\1")
        self._others = pc.replace_substring_regex(text, _UNITS, "")

    def under(self, convention: str) -> Tensor:
        """Return the numbers, with NaN for a missing or unreadable cell."""
        if self._typed is not None:
            return self._typed
        plain = self._plain
        if convention == "comma":
            has_point = pc.match_substring(plain, ".")
            if pc.any(has_point).as_py():
                is_valid = pc.or_(
                    pc.invert(has_point), pc.match_substring_regex(plain, _PLAIN_THOUSANDS)
                )
                plain = pc.replace_substring(pc.if_else(is_valid, plain, None), ".", "")
        numbers = np.full(len(self.is_missing), np.nan)
        numbers[self._is_plain] = _floats(plain)
        if self._others is not None:
            (decimal, group), text = _MARKS[convention], self._others
            valid = pc.if_else(pc.match_substring_regex(text, _pattern(decimal, group)), text, None)
            bare = pc.replace_substring_regex(valid, f"{re.escape(group)}|{_GAPS}|^\\+", "")
            numbers[self._is_other] = _floats(pc.replace_substring(bare, decimal, "."))
        return numbers


class Sums:
    """A column's total and its largest number, by which a row of totals is recognised."""

    def __init__(self) -> None:
        self.total = self.largest = 0.0
        self.row = self.non_zero = 0

    def add(self, numbers: Tensor, start: int) -> None:
        finite = np.where(np.abs(numbers) < 1e150, numbers, 0)
        self.total += float(finite.sum())
        self.non_zero += int(np.count_nonzero(finite))
        row = int(np.abs(finite).argmax())
        if abs(finite[row]) > abs(self.largest):
            self.largest, self.row = float(finite[row]), start + row


class NumberFacts:
    """How a whole column reads under the two conventions. The numbers are not kept."""

    def __init__(self, chunks: Iterable[pa.Array]) -> None:
        self.present = 0
        """How many cells are not missing."""
        self.limits = 0
        """How many cells are a number after < or >."""
        self.first_limit: int | None = None
        self.has_comma = self.has_fractions = False
        self.first_fault: dict[str, int] = {}
        self.first_ambiguity: int | None = None
        """A row, such as 1,234, that the conventions read differently."""
        self.sums = {convention: Sums() for convention in _MARKS}
        self._faults = dict.fromkeys(_MARKS, 0)
        self._readable = start = 0
        for chunk in chunks:
            self._add(Readings(chunk), start)
            start += len(chunk)

    def _add(self, cells: Readings, start: int) -> None:
        point, comma = readings = [cells.under(convention) for convention in _MARKS]
        self.present += int((~cells.is_missing).sum())
        self.has_comma |= cells.has_comma
        is_readable = ~np.isnan(point) | ~np.isnan(comma)
        # Limits do not make a column numeric, because bands such as <40 are categories.
        self._readable += int((is_readable & ~cells.is_limit).sum())
        limits = np.flatnonzero(is_readable & cells.is_limit)
        self.limits += len(limits)
        if len(limits) and self.first_limit is None:
            self.first_limit = start + int(limits[0])
        for convention, numbers in zip(_MARKS, readings, strict=True):
            self.sums[convention].add(numbers, start)
            self.has_fractions |= bool((np.floor(numbers) < numbers).any())
            faults = np.flatnonzero(~np.isfinite(numbers) & ~cells.is_missing)
            self._faults[convention] += len(faults)
            if len(faults):
                self.first_fault.setdefault(convention, start + int(faults[0]))
        differ = np.flatnonzero((point < comma) | (point > comma))
        if len(differ) and self.first_ambiguity is None:
            self.first_ambiguity = start + int(differ[0])

    @property
    def looks_numeric(self) -> bool:
        """Whether most cells are numbers. The rest are then mistakes, and not categories."""
        return self._readable > 0.5 * self.present

    @property
    def is_all_numbers(self) -> bool:
        return self._readable + self.limits == self.present

    def evidence(self) -> str | None:
        """Return the convention that reads more of the cells, if one does."""
        point, comma = self._faults.values()
        if point == comma:
            return None
        return "point" if point < comma else "comma"
