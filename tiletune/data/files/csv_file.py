"""CSV and TSV files as spreadsheets save them. Every cell is text, so 007 and NA stay as typed."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from tiletune.data.conversation import MAX_ROW_BYTES, RowProblem
from tiletune.data.files.line_index import TextTable, lines
from tiletune.errors import UserError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
_COLUMN_NAME = re.compile(r"([^\W\d][\w ()-]{0,40})?")  # no file name, number or sentence
HeaderCheck = Callable[[Sequence[str]], str | None]  # why these names are no header, or None

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    padded: bool  # spaces follow the header's delimiters, so cells are stripped too
    header: tuple[str, ...] = ()

    def records(self, text: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(text, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True)

    def parse(self, text: str) -> dict[str, str]:
        try:
            # Universal newlines, so that a cell with several lines reads the same from Windows.
            cells, *more = self.records(io.StringIO(text, newline=None))
        except csv.Error:
            raise RowProblem(
                'a quotation mark is not closed. Put the cell in quotes and write " inside as ""'
            ) from None
        if any(more):
            raise RowProblem("a cell has a line break. Put the cell in quotes")
        width = len(self.header)
        if any(cell.strip() for cell in cells[width:]):
            raise RowProblem(
                f"{len(cells)} cells, but the header has {width}. "
                f"Put quotes around any cell that contains {self.delimiter!r}"
            )
        cells = [cell.strip() for cell in cells] if self.padded else cells
        return dict(zip(self.header, [*cells, *[""] * width], strict=False))


def open_csv(path: Path, name: str, header_problem: HeaderCheck) -> TextTable:
    with path.open("rb") as file:
        number, dialect = _find_header(file, name, header_problem)
        table = TextTable(path, dialect.parse)
        for start, content, cells in _records(file, dialect):
            names = _names(cells or [])
            # Concatenated files repeat their header.
            if cells is None or (names and names != dialect.header):
                table.add(number + 1, start, content)
            number += content.count(b"\n")
    return table


def _text(line: bytes) -> str:
    return line.decode(errors="replace").removeprefix("\ufeff").rstrip("\x1a")


def _names(cells: list[str]) -> tuple[str, ...]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _find_header(file: BinaryIO, name: str, header_problem: HeaderCheck) -> tuple[int, _Dialect]:
    """The first line that names usable columns under some delimiter. A title may stand above it."""
    widest: tuple[str, ...] = ()
    usable: list[tuple[int, int, _Dialect]] = []
    for number, (start, line) in enumerate(islice(lines(file), HEADER_SEARCH_LINES), start=1):
        for dialect in _candidate_dialects(_text(line[: 2**16])):
            if dialect.header and header_problem(dialect.header) is None:
                usable.append((number, start + len(line), dialect))
            elif len(widest) < min(len(dialect.header), 2):
                widest = dialect.header
    if not usable:
        is_header = len(widest) > 1 and all(map(_COLUMN_NAME.fullmatch, widest))
        advice = "" if is_header else ". The file needs a header line"
        raise UserError(f"{name}: {f'{header_problem(widest)}{advice}' if widest else 'no rows'}.")
    # A single word that names a column is more likely a title, if a wider header follows.
    number, end, dialect = min(usable, key=lambda found: len(found[2].header) == 1)
    for column in filter(None, dialect.header):
        if dialect.header.count(column) > 1:
            raise UserError(f"{name}:{number}: two columns are called {column!r}. Rename one.")
    file.seek(end)
    return number, dialect


def _candidate_dialects(line: str) -> Iterator[_Dialect]:
    """The line as a header under each delimiter, the most frequent first."""
    line = line.replace("\r", "").rstrip("\n")
    for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        padded = line.count(f"{delimiter} ") >= len(cells) - 1 > 0
        yield _Dialect(delimiter, padded, _names(cells))


def _records(file: BinaryIO, dialect: _Dialect) -> Iterator[tuple[int, bytes, list[str] | None]]:
    """Each record's offset, bytes and cells. A line with broken quotes has None for cells."""
    taken: list[tuple[int, bytes]] = []

    def feed() -> Iterator[str]:
        for start, line in lines(file):
            taken.append((start, line))
            if start + len(line) - taken[0][0] > MAX_ROW_BYTES:
                raise csv.Error
            yield _text(line).rstrip("\r\n") + "\n"

    while True:
        try:
            for cells in dialect.records(feed()):
                yield taken[0][0], b"".join(line for _, line in taken), cells
                taken.clear()
            return
        except csv.Error:
            yield *taken[0], None
            if len(taken) > 1:
                file.seek(taken[1][0])
            taken.clear()
