"""CSV and TSV files as spreadsheets save them. Every cell is text, so 007 and NA stay as typed."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import BinaryIO

from tiletune.data.conversation import MAX_ROW_BYTES, RowProblem
from tiletune.data.files.line_index import TextTable, lines
from tiletune.data.formats.cells import ListText
from tiletune.data.formats.columns import USUAL_NAMES, plain_name
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.errors import UserError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
_COLUMN_NAME = re.compile(r"([^\W\d][\w ()-]{0,40})?")  # no file name, number or sentence
# A line's first cell, and the delimiter after it.
_FIRST_PATH = re.compile(r'"?([^"\t,;|]+\.\w{3,4}(?:#page=\d+)?)"?([\t,;|]|$)')
_PATH_AND_SPACE = re.compile(r"([^\s,;|]+)( )[^\t]*$")
_LABEL_COLUMNS = ("image", "text")
HeaderCheck = Callable[[Sequence[str]], str | None]  # why these names are no header, or None

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    padded: bool  # spaces follow the header's delimiters, so cells are stripped too
    header: tuple[str, ...] = ()
    has_header: bool = True
    quoted: bool = True

    def records(self, text: Iterable[str]) -> Iterator[list[str]]:
        if self.quoted:
            return csv.reader(
                text, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True
            )
        most = 1 if self.delimiter == " " else -1
        return (line.rstrip("\n").split(self.delimiter, most) for line in text)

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
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            raise RowProblem(
                f"{len(cells)} cells, but the {'header' if self.has_header else 'first row'} has "
                f"{width}. Put quotes around any cell that contains {self.delimiter!r}"
            )
        cells = [cell.strip() for cell in cells] if self.padded else cells
        # In a label file, [1] is a transcription.
        if "[" in text and (self.has_header or self.header != _LABEL_COLUMNS):
            cells = [ListText(cell) if cell[:1] == "[" else cell for cell in cells]
        return dict(zip(self.header, [*cells, *[""] * width], strict=False))


def open_csv(path: Path, name: str, header_problem: HeaderCheck) -> TextTable:
    with path.open("rb") as file:
        number, dialect = _find_header(file, name, header_problem)
        table = TextTable(path, dialect.parse)
        for start, content, cells in _records(file, dialect):
            names = _names(cells or [])
            # Concatenated files repeat their header.
            if cells is None or (names and (names != dialect.header or not dialect.has_header)):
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
    """The first line that names usable columns under some delimiter. A title may stand above it.

    Failing that, the likeliest columns, so that the rows' reader can say what is missing.
    """
    candidates = [
        (number, start + len(line), dialect)
        for number, (start, line) in enumerate(islice(lines(file), HEADER_SEARCH_LINES), start=1)
        for dialect in _candidate_dialects(_text(line[: 2**16]))
        if dialect.header
    ]
    if not candidates:
        raise UserError(f"{name}: no rows.")
    # In a.jpg<tab>one, two, three, the delimiter that sets the image off is not the most frequent.
    ways = [dialect for number, _, dialect in candidates if number == candidates[0][0]]
    first = next((d for d in ways if any(map(looks_like_image, d.header))), ways[0])
    usable = [found for found in candidates if header_problem(found[2].header) is None]
    has_header = _is_header(first.header, [d.header for _, _, d in candidates[len(ways) :]])
    # A title may name a file, as in "Pages of report.pdf".
    wider = (dialect.header for _, _, dialect in usable if len(dialect.header) > len(first.header))
    has_header = has_header or any(map(_is_header, wider))
    if not has_header and (bare := _without_header(file, first, header_problem)):
        file.seek(0)
        return 0, bare
    if not usable:
        above = takewhile(lambda found: not any(map(looks_like_image, found[2].header)), candidates)
        widest = max(islice(above, 10 * len(DELIMITERS)), key=_width, default=candidates[0])
        if not has_header and not all(map(_COLUMN_NAME.fullmatch, widest[2].header)):
            file.seek(0)
            return 0, _by_position(first)
        usable = [widest]
    # A single word that names a column is more likely a title, if a wider header follows.
    number, end, dialect = min(usable, key=lambda found: _width(found) == 1)
    for column in filter(None, dialect.header):
        if dialect.header.count(column) > 1:
            raise UserError(f"{name}:{number}: two columns are called {column!r}. Rename one.")
    file.seek(end)
    return number, dialect


def _width(candidate: tuple[int, int, _Dialect]) -> int:
    return len(candidate[2].header)


def _is_header(cells: Sequence[str], below: Iterable[Sequence[str]] = ()) -> bool:
    """Whether the line names a usual column, or has no image where the lines below it have one."""
    starts = (cell.partition(gap)[0] for cell in cells for gap in " \t")
    if any(map(looks_like_image, chain(cells, starts))):
        return False
    is_usual = not set(map(plain_name, cells)).isdisjoint(chain(*USUAL_NAMES.values()))
    return is_usual or any(map(looks_like_image, chain(*below)))


def _by_position(first: _Dialect) -> _Dialect:
    return replace(first, header=tuple(map(str, range(len(first.header)))), has_header=False)


def _without_header(
    file: BinaryIO, first: _Dialect, header_problem: HeaderCheck
) -> _Dialect | None:
    """If the user names positions, or if the first line is an image's path and its text."""
    file.seek(0)
    line = next(text for _, line in lines(file) if (text := _text(line).strip("\r\n")).strip())
    starts = (pattern.match(line[: 2**16]) for pattern in (_FIRST_PATH, _PATH_AND_SPACE))
    if end := next((path for path in starts if path and looks_like_image(path[1])), None):
        delimiter = end[2] or "\t"
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        padded = delimiter != "\t" and line.startswith(" ", end.end())
        width = 2 if delimiter == " " else max(len(_names(cells)), min(len(cells), 2))
        first = _Dialect(delimiter, padded, ("",) * width)
    dialect = _by_position(first)
    if header_problem(dialect.header) is not None:
        if not end:
            return None
        labelled = replace(dialect, header=_LABEL_COLUMNS[: len(first.header)])
        if len(first.header) <= 2 and header_problem(labelled.header) is None:
            dialect = labelled
    is_raw = dialect.delimiter in "\t " and line[:1] != '"' and not _is_quoted(file, dialect)
    return replace(dialect, quoted=not is_raw)


def _is_quoted(file: BinaryIO, dialect: _Dialect) -> bool:
    """Whether a CSV writer wrote the quotes. In most label files, they are part of the text."""
    file.seek(0)
    has_quotes = False
    for _, content, cells in _records(file, dialect):
        if b'"' in content:
            written, has_quotes = io.StringIO(), True
            csv.writer(written, delimiter=dialect.delimiter).writerow(cells or ())
            if written.getvalue().splitlines() != _text(content).splitlines():
                return False
    return has_quotes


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
