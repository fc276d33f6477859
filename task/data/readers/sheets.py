"""Reads one sheet of an Excel or OpenDocument file, with every cell as text."""

import datetime
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from task.common import DataError, column_key, list_few, log, suggestion
from task.data.readers.cells import Cells, NumberedRow, check_width
from task.data.readers.header import SEARCH_ROWS, find_header, target_columns
from task.data.readers.sheet_size import check_unpacked_size
from task.data.samples import ReadOptions

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_sheet(path: Path, options: ReadOptions) -> tuple[str, Cells]:
    """Return the sheet's name for messages, and its cells."""
    try:
        if zipfile.is_zipfile(path):
            check_unpacked_size(path)
        with CalamineWorkbook.from_path(path) as book:
            sheet = _choose(path, book, options)
            origin = f"{path}, sheet {sheet.name}" if len(book.sheet_names) > 1 else str(path)
    except PasswordError:
        raise DataError(f"{path} has a password. Save a copy without one.") from None
    # zipfile raises RuntimeError for a password or an unknown compression.
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        problem = f"{path} is not a spreadsheet that can be read: {error}"
        raise DataError(f"{problem}. Save it again, as .xlsx or .csv.") from error
    check_width(origin, sheet.width)
    typed: set[int] = set()
    start = list(islice(_rows(sheet, options, set()), SEARCH_ROWS))
    header = find_header(origin, {None: start}, options)
    cells = header.collect(origin, _rows(sheet, options, typed), options)
    return origin, cells._replace(typed=typed)


def _choose(path: Path, book: CalamineWorkbook, options: ReadOptions) -> CalamineSheet:
    names = book.sheet_names
    if options.sheet is not None:
        # A sheet that is called 2 comes before the second sheet.
        known = {str(number): name for number, name in enumerate(names, 1)}
        known |= {column_key(name): name for name in names}
        name = options.sheet if options.sheet in names else known.get(column_key(options.sheet))
        if name is not None:
            return book.get_sheet_by_name(name)
        if not options.unlabelled or len(names) > 1:
            problem = f"has no sheet {options.sheet!r}"
            raise DataError(
                f"{path} {problem}.{suggestion(options.sheet, names)} Its sheets are "
                f"{list_few(names, 20)}.",
                public=f"its file {problem}",
            )
    filled = [
        sheet.name
        for sheet in book.sheets_metadata
        if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        and (len(names) == 1 or book.get_sheet_by_name(sheet.name).height)
    ]
    if not filled:
        raise DataError(f"{path} is empty.")
    if len(filled) > 1:
        labelled = [name for name in filled if _names_label(book.get_sheet_by_name(name), options)]
        if len(labelled) == 1 and not options.column_names:
            message = "%s has the sheets %s. Only %s names the label, and is read."
            log.warning(message, path, list_few(filled), labelled[0])
            return book.get_sheet_by_name(labelled[0])
        raise DataError(
            f"{path} has the sheets {list_few(filled, 20)}. Say which to read, with sheet.",
            public="its file has several sheets, so the run must name the sheet",
        )
    return book.get_sheet_by_name(filled[0])


def _names_label(sheet: CalamineSheet, options: ReadOptions) -> bool:
    start = islice(_rows(sheet, options, set()), SEARCH_ROWS)
    return bool(target_columns(options, {column_key(cell) for _, row in start for cell in row}))


def _rows(sheet: CalamineSheet, options: ReadOptions, typed: set[int]) -> Iterator[NumberedRow]:
    """Yield the rows that are not empty, and add to `typed` as `Cells` describes it."""
    if sheet.start is None:
        return
    merges: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if 0 <= left - sheet.start[1] < sheet.width:
            merges.setdefault(top, []).append((left - sheet.start[1], bottom))
    carried: list[tuple[int, int, str]] = []
    # The rows start at the top of the sheet, and the columns at the first that is used.
    for index, values in enumerate(sheet.iter_rows()):
        if values.count("") == len(values):
            continue
        row = list(map(_as_text, values))
        for column, value in enumerate(values):
            if isinstance(value, float | datetime.timedelta) and "." in row[column]:
                if options.decimal == "comma":  # As the numbers that were typed as text are.
                    row[column] = row[column].replace(".", ",")
                else:
                    typed.add(column)
        carried = [merge for merge in carried if merge[1] >= index]
        carried += [(column, bottom, row[column]) for column, bottom in merges.get(index, ())]
        if any(map(str.strip, row)):
            for column, _, text in carried:
                row[column] = text
            yield index + 1, row


def _as_text(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)  # As the sheet stores it.
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).replace("\0", "")
