"""Guesses what a column holds, from its name and its cells."""

import re
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from task.common import column_key
from task.data.readers.table_file import UNNAMED, TableFile
from task.data.summary import ColumnKind
from task.data.tokens import UNSPACED

_ID_NAME = re.compile(r"(.* )?(id|uuid|guid)|id .*")
# These can also mean something else, as PID does, so the cells must look like identifiers too.
_WHOSE = r"u?subj(ect)?|pat(ient)?|pt|participant|person|case|record|chart|customer|client|member"
_RECORD_NAME = re.compile(
    rf"(.* )?({_WHOSE}|user|account|hospital|nhs|study|sample|specimen|accession|encounter) ?"
    r"(id|identifier|key|no|nr|nbr|num|number|#)\.?"
    rf"|{_WHOSE}|(visit|admission|stay|row) ?id|(.* )?(mrn|ssn)( .*)?|[pe]id"
)
_MANY_RECORDS = 20
_ROW_NAME = re.compile(r"index( level \d)?|idx|row( number)?|unnamed: 0|nr|no\.?|#")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){{1,2}}"
    rf"|\d\d?[ .-]+{_MONTH}[ ,-]+(\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})([ t,]+\d\d?:\d\d.{{0,20}})?",
    re.IGNORECASE,
)
_KIND_SAMPLE = 2000


def guess_kind(file: TableFile, name: str) -> ColumnKind:
    facts = file.facts(name)
    if not facts.present:
        return "empty"
    spelling = file.spellings.get(name, name)
    in_words = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelling))  # As in CustomerID.
    counts_rows = _ROW_NAME.fullmatch(name) and _is_unique(file, name)
    is_measure = facts.looks_numeric and facts.has_fractions
    if name == UNNAMED or (not is_measure and (_ID_NAME.fullmatch(in_words) or counts_rows)):
        return "id"
    if name in file.rules and file.rules[name].converts:
        return "numeric"
    if not is_measure and _RECORD_NAME.fullmatch(in_words) and _holds_records(file, name):
        return "id"
    if facts.looks_numeric:
        return "numeric"
    step = sum(1 for _ in filter(str.strip, file.texts(name))) // _KIND_SAMPLE + 1
    texts = list(islice(filter(str.strip, file.texts(name)), 0, None, step))
    if sum(bool(_DATE.fullmatch(text.strip())) for text in texts) > len(texts) / 2:
        return "date"
    count = sum(len(text.split()) + len(re.findall(f"[{UNSPACED}]", text)) / 4 for text in texts)
    has_letters = sum(bool(re.search(r"[^\W\d]{2}", text)) for text in texts) > len(texts) / 2
    fewest_words = 2 if len(set(texts)) > len(texts) / 2 else 6  # Categories recur.
    return "text" if has_letters and count / len(texts) >= fewest_words else "categorical"


def _holds_records(file: TableFile, name: str) -> bool:
    """Whether the cells have digits, and more different values than codes would."""
    cells = pa.chunked_array(file.text_chunks(name), pa.string())
    with_digits = pc.sum(pc.match_substring_regex(cells, r"^\S*\d\S* *$")).as_py()
    count = pc.count_distinct(cells).as_py()
    are_many = count > _MANY_RECORDS or count == len(cells) > 2
    return bool(are_many and with_digits > file.facts(name).present / 2)


def _is_unique(file: TableFile, name: str) -> bool:
    cells = pa.chunked_array(file.text_chunks(name), pa.string())
    return bool(pc.count_distinct(cells).as_py() == len(cells))
