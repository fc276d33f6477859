"""Guesses what a table's column holds."""

import re

from task.common.names import column_key
from task.data.agreement import ColumnKind
from task.data.readers.table_file import UNNAMED, TableFile
from task.data.tokens import UNSPACED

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


def guess_kind(table: TableFile, name: str) -> ColumnKind:
    cells = table.cells(name)
    if cells.is_missing.all():
        return "empty"
    spelling = table.spellings.get(name, name)
    name_in_words = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelling))  # As in CustomerID.
    counts_rows = _ROW_NAME.fullmatch(name) and len(set(table.texts(name))) == len(table.lines)
    is_measure = cells.looks_numeric and any((v % 1 > 0).any() for v in cells.readings.values())
    if name == UNNAMED or (not is_measure and (_ID_NAME.fullmatch(name_in_words) or counts_rows)):
        return "id"
    if cells.looks_numeric:
        return "numeric"
    texts = [text for text in table.texts(name) if text.strip()]
    texts = texts[:: len(texts) // _KIND_SAMPLE + 1]
    if sum(bool(_DATE.fullmatch(text.strip())) for text in texts) > len(texts) / 2:
        return "date"
    whole = " ".join(texts)
    mean_words = (len(whole.split()) + len(re.findall(f"[{UNSPACED}]", whole)) / 4) / len(texts)
    has_letters = sum(bool(re.search(r"[^\W\d]{2}", text)) for text in texts) > len(texts) / 2
    fewest_words = 2 if len(set(texts)) > len(texts) / 2 else 6  # Categories recur.
    return "text" if has_letters and mean_words >= fewest_words else "categorical"
