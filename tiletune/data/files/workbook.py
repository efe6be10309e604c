"""Excel workbooks. A sheet is cached as CSV, with each cell as the text that Excel shows."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from tiletune.data.conversation import UnclearText
from tiletune.data.files.csv_file import HeaderCheck, open_csv
from tiletune.data.files.number_format import UnknownFormat, shown_moment, shown_number
from tiletune.data.files.unpack import converted
from tiletune.errors import UserError

# Noncharacters, for the CSV. The first keeps each row on the line that has its number.
_NEWLINE, _PROBLEM = "\ufdd0", "\ufdd1"
_FIRST_CUSTOM = 164  # among the ids of number formats


class Sheet:
    def __init__(self, path: Path, name: str, sheet: str | None, key: str, check: HeaderCheck):
        def write(target: BinaryIO) -> None:
            text = io.TextIOWrapper(target, "utf-8", errors="replace", newline="")
            csv.writer(text, quoting=csv.QUOTE_ALL).writerows(_read(path, sheet, key))
            text.detach()

        try:
            with zipfile.ZipFile(path) as archive:
                self.has_pictures = any(n.startswith("xl/media/") for n in archive.namelist())
            self._table = open_csv(converted(path, "sheet", write, sheet or ""), name, check)
        except (UserError, PermissionError):
            raise
        except Exception as error:  # openpyxl passes on those of its zip and XML parsers
            raise UserError(
                f"{path} is encrypted, damaged or no .xlsx workbook ({error}). Save it again, "
                "without a password."
            ) from error

    def __len__(self) -> int:
        return len(self._table)

    def number(self, index: int) -> int:
        return self._table.number(index)

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        for row in self._table.rows(start, stop):
            yield {_text(k): _text(v) for k, v in row.items()} if isinstance(row, dict) else row


def _text(stored: Any) -> Any:
    if not isinstance(stored, str) or not (_NEWLINE in stored or _PROBLEM in stored):
        return stored
    text, _, problem = stored.replace(_NEWLINE, "\n").partition(_PROBLEM)
    if not problem:
        return type(stored)(text)  # a list stays one
    unclear = UnclearText(text)
    unclear.problem = problem
    return unclear


def _read(path: Path, wanted: str | None, key: str) -> Iterator[list[str]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of parts that it could not save
        # One load gives formulas and merged cells. The other gives the formulas' stored results.
        layout = _chosen_sheet(load_workbook(path), wanted, key, path)
        with zipfile.ZipFile(path) as archive:  # XlsxWriter stores 0, and leaves the work to Excel
            is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheet = book[layout.title]
            sheet.reset_dimensions()  # some writers state them wrongly
            merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
            ends = {(r.min_row, r.min_col): r.max_row for r in layout.merged_cells.ranges}
            for number, cells in enumerate(sheet.iter_rows(), start=1):
                texts = dict(enumerate((_shown(c, layout, is_stale) for c in cells), start=1))
                merged |= {c: (ends[number, c], t) for c, t in texts.items() if (number, c) in ends}
                texts |= {column: text for column, (end, text) in merged.items() if number <= end}
                yield [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]


def _chosen_sheet(book: Any, wanted: str | None, key: str, path: Path) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    filled = [
        title
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible" and sheet.max_row > 1
    ]
    if wanted is None and not filled:
        raise UserError(f"{path} has no visible sheet with a header and rows.")
    if wanted is None and len(filled) == 1:
        return sheets[filled[0]]
    if wanted not in sheets:
        listed = ", ".join(sheets if wanted else filled)
        raise UserError(f"{path} has the sheets {listed}. Choose one with {key}.subset.")
    return sheets[wanted]


def _shown(cell: Any, layout: Any, is_stale: bool) -> str:
    if not hasattr(cell, "row"):  # a gap between the stored cells
        return ""
    value = cell.value
    try:
        is_missing = (value is None and cell.data_type != "str") or (value == 0 and is_stale)
        if is_missing and layout.cell(cell.row, cell.column).data_type == "f":
            raise UnknownFormat("has a formula and no result. Open the file in Excel, and save it")
        if cell.data_type == "e":
            raise UnknownFormat(f"shows the error {value}. Repair it")
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, int | float):
            # openpyxl takes the built-in formats of Asian regions, such as dates, for General.
            if cell.number_format == "General" and 0 < cell.style_array.numFmtId < _FIRST_CUSTOM:
                raise UnknownFormat("has a regional format. Give the column a custom one")
            return shown_number(value, cell.number_format)
        if isinstance(value, datetime.date | datetime.time):
            return shown_moment(value, cell.number_format)
        if isinstance(value, datetime.timedelta):
            raise UnknownFormat("holds a duration. Write it as text, or save the sheet as CSV")
    except UnknownFormat as problem:
        text = "" if is_missing else str(value).removesuffix(" 00:00:00")
        return f"{text}{_PROBLEM}cell {cell.coordinate} {problem}"
    return re.sub(r"\r\n?|\n", _NEWLINE, unescape(value or ""))
