"""Finds the numbers in a column that stand for a missing value, such as -999."""

import re
from functools import cache
from itertools import product

import numpy as np

from task.common import Tensor

_MOST_AT_ONE_END = 3
_USUAL_CODE = re.compile(
    r"-\d|-?(9+[6-9]?|8{2,}|7{2,})(\.9+)?|-1+|-10+"
    r"|-?3276[78]|65535|-?214748364[78]"  # The ends of the integer types.
)
_CAN_BE_ZERO = re.compile(
    r"\b(\w*dos(es?|is|age|ering)|(mg|mcg|ml|iu|gy)(?! ?(/|dl\b|l\b|ml\b|min\b|per\b))|"
    r"daily|weekly|per (day|week|month|year)|cigarettes|cigs|drinks|"
    r"\w*(saldo|anzahl|betrag|kosten)|solde|montant|importe|counts?|n|num|number|amounts?|balances?|volume|"
    r"salary|wages?|income|revenue|sales|pay(ments?)?|paid|costs?|charges?|fees?|price|spend(ing)?|"
    r"spent|loan|debt|credit|deposit|savings|gain|loss|duration|minutes|hours|days|weeks|months|"
    r"years(?! old)|visits|steps|units|quantity|qty)\b"
)


def missing_codes(
    name: str, values: Tensor, units: Tensor | None, fewest: int, *, may_be_zero: bool = False
) -> tuple[float, ...]:
    """Return the repeated values that lie far outside the rest of the column.

    `units` is equal for rows that count as one. A value that could be somebody's real measurement
    is returned only if `fewest` units have it.
    """
    may_be_zero = may_be_zero or bool(_CAN_BE_ZERO.search(name))
    is_known = ~np.isnan(values)
    known = values[is_known]
    found, counts = np.unique(known, return_counts=True)
    ends = range(min(_MOST_AT_ONE_END, len(found)) + 1)

    @cache
    def repeats(value: float) -> int:
        is_it = known == value
        return int(is_it.sum()) if units is None else len(np.unique(units[is_known][is_it]))

    # The values at either end, from the most to the fewest, leaving two at least.
    for low, high in sorted(product(ends, ends), key=sum, reverse=True)[:-1]:
        rest = slice(low, len(found) - high)
        if len(found) - low - high >= 2:
            outer = [*found[:low].tolist(), *found[rest.stop :].tolist()]
            rest_of_column = _Rest(found[rest], counts[rest], len(known), may_be_zero)
            if all(rest_of_column.is_code(value, repeats(value), fewest) for value in outer):
                return tuple(outer)
    return ()


class _Rest:
    """A column without its outermost values: its sorted different values, and their counts."""

    def __init__(self, values: Tensor, counts: Tensor, rows: int, may_be_zero: bool) -> None:
        self._values, self._counts, self._may_be_zero = values, counts, may_be_zero
        self._is_most = counts.sum() > rows / 2
        self._span = float(values[-1] - values[0])

    def is_code(self, value: float, repeats: int, fewest: int) -> bool:
        values, span = self._values, self._span
        gap = max(values[0] - value, value - values[-1])
        is_varied = len(values) >= 10
        if value == 0:
            return repeats >= fewest and self._excludes_zero(repeats)
        if not _USUAL_CODE.fullmatch(f"{value:.12g}"):
            # Amounts come in round lumps, such as a double dose. A measurement does not.
            is_measured = len(values) >= 20 and not self._may_be_zero and repeats >= 2 * fewest
            is_far = gap >= span * (1 if is_measured else 2)
            return repeats >= fewest and is_varied and self._is_most and is_far
        if abs(value) >= 999 and gap >= 5 * span:
            return True
        if repeats < (2 if abs(value) >= 99 or (value < 0 and is_varied) else fewest):
            return False
        if gap >= span * (1 if len(values) > 2 else 3):
            return True
        # Below amounts, a negative number need not be far to be impossible.
        is_impossible = value < 0 <= values[0] and gap > 3 * np.median(np.diff(values[:10]))
        if is_impossible and repeats >= fewest:
            return is_varied
        return is_varied and gap >= self._deviation() * (0.5 if is_impossible else 3)

    def _excludes_zero(self, repeats: int) -> bool:
        """Whether this is a measure that clusters far above zero, as a blood pressure does."""
        if len(self._values) < 15 or not self._is_most or self._may_be_zero:
            return False
        deviation = self._deviation()
        # Among very many rows, a few zeros can be the end of the tail.
        gaps = 1 if repeats > self._counts.sum() / 500 else 3
        return bool(self._quantile(0.5) > 3 * deviation and self._values[0] > gaps * deviation)

    def _deviation(self) -> float:
        """The standard deviation of a normal distribution with the same 10% and 90% points."""
        return (self._quantile(0.9) - self._quantile(0.1)) / 2.563 or self._span

    def _quantile(self, share: float) -> float:
        ends = self._counts.cumsum()
        return float(self._values[np.searchsorted(ends, share * ends[-1])])
