"""Recognises dates, written as text or as numbers."""

import re

import numpy as np

from task.common import Tensor

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){{1,2}}"
    rf"|\d\d?[ .-]+{_MONTH}[ ,-]+(\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})([ t,]+\d\d?:\d\d.{{0,20}})?",
    re.IGNORECASE,
)
_DATE_NAME = re.compile(
    r"\b(dt|do[bd]|born|birthday|(time)?stamp|datetime|fecha|datum|data|dato|pvm|tarihi?|дата)\b|"
    r"datum\b|日期|日付|年月日|날짜|일자|"
    r"(\b|birth|death|visit|start|end|adm|admit)date|(?<=ed )(at|on)$"
)
_SPAN_NAME = re.compile(r"\b(days|since|until|between|age|count|number)\b|\bto\b.")
_EVENT_NAME = re.compile(
    r"((admi(t|tted|ssion)|discharged?|visit|enroll?(ed|ment)|diagnos(ed|is)|surgery|birth|death|"
    r"died|seen|onset|start|end|entry|exit|first|last|follow ?up|of|day|time|when|contact|ts) ?)+"
    r"|[a-z]+dt"  # As trials name them.
)
# A spreadsheet counts days from 1899-12-30.
_SERIAL_1910, _SERIAL_1970, _SERIAL_2060 = 3654, 25569, 58441


def are_dates(name: str, numbers: Tensor) -> bool:
    """Whether a column's name or values show its numbers to be dates."""
    known = np.unique(numbers[np.isfinite(numbers)])
    if not len(known):
        return False

    def mostly(are_so: Tensor) -> bool:  # The others may be codes for a missing date.
        return bool(np.count_nonzero(~are_so) <= min(len(known) // 5, 2))

    def within(low: float, high: float) -> bool:
        return mostly((low <= known) & (known <= high))

    if mostly(
        _is_day(known) | _is_day(known // 1e4) | _is_day(known // 1e6)
    ):  # 20240131, and time.
        return True
    if _DATE_NAME.search(name) and not _SPAN_NAME.search(name):
        if name == "data":  # It is also an English word.
            return within(_SERIAL_1970, _SERIAL_2060)
        return within(_SERIAL_1910, np.inf)  # Also 31012024, 202401 and seconds since 1970.
    is_event = bool(_EVENT_NAME.fullmatch(name))
    spans = (
        (_SERIAL_1970, _SERIAL_2060),
        (6e8, 3e9),
        (6e11, 3e12),
    )  # Days, seconds and milliseconds.
    return is_event and any(within(*span) for span in spans)


def _is_day(numbers: Tensor) -> Tensor:
    year, month, day = numbers // 10_000, numbers // 100 % 100, numbers % 100
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (numbers % 1 == 0)
    is_day: Tensor = is_valid & (year >= 1880) & (year <= 2100)
    return is_day
