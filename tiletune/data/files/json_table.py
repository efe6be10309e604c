"""JSON files: a row per line, one list of rows, or indented rows one after another."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, BinaryIO

from tiletune.data.files.text_table import TOO_LARGE, TextTable, lines
from tiletune.data.rows.conversation import MAX_NESTING, MAX_ROW_BYTES, RowProblem
from tiletune.errors import UserError

# Numbers stay as typed: the answer 1.50 is not 1.5. NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
_BLANK = b" \t\r\n\x1a" + codecs.BOM_UTF8
_SEPARATORS = re.compile(r"[ \t\r\n,\x1a]*")
_LIST_THEN_LIST = re.compile(r"\[[^\n]*\][ \t\r]*\n\s*\[")
_OBJECT_THEN_OBJECT = re.compile(r"\{[^\n]*\}[ \t\r]*\n\s*\{")
_WRAPPER = re.compile(  # such as {"version": 2, "data": [
    r'\{\s*(?:"[^"]*"\s*:\s*(?:"[^"]*"|[\w.]+)\s*,\s*)*'
    r'"(?:data|rows|records|items|examples|samples|annotations|train)"\s*:\s*\[',
    re.IGNORECASE,
)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text.rstrip(" \t\r\n,\x1a"))
    except json.JSONDecodeError as error:
        raise RowProblem(f"bad JSON at character {error.pos + 1}: {_reason(error)}") from None
    except RecursionError:
        raise RowProblem(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _reason(error: json.JSONDecodeError) -> str:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 20]
    return f"{reason} at {found!a}" if found else "the row is cut short"


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in children if not isinstance(items, str) for item in items]
        level = [item for item in level if isinstance(item, dict | list)]
    if level:
        raise RowProblem(_TOO_DEEP)


def open_json(path: Path, name: str, *, one_document: bool) -> TextTable:
    """The content decides how rows are laid out, since .json and .jsonl are often mixed up."""
    table = TextTable(path, parse_json)
    with path.open("rb") as file:
        values = _Values(file)
        try:
            if _has_row_per_line(path, one_document):
                file.seek(0)
                for number, (start, line) in enumerate(lines(file), start=1):
                    if line.lstrip(_BLANK):
                        table.add(number, start, line)
            else:
                _index_values(values, table)
        except RowProblem as problem:
            raise UserError(
                f"{name}:{len(table) + 1}: {problem}, on line {_line_at(path, values.offset)}. "
                "The rows after it cannot be told apart, so it has to be repaired."
            ) from None
    return table


def _has_row_per_line(path: Path, one_document: bool) -> bool:
    with path.open("rb") as file:
        values = _Values(file)
        first = values.peek()
        if one_document and _WRAPPER.match(values.text, values.position):
            return bool(_OBJECT_THEN_OBJECT.match(values.text, values.position))
        if first == "[":  # either all rows, or the turns of the first row
            return bool(_LIST_THEN_LIST.match(values.text, values.position))
        if first != "{":
            return True
        try:
            return b"\n" not in values.take()[1] and values.peek_on_line() != "{"
        except RowProblem:
            return True


def _index_values(values: "_Values", table: TextTable) -> None:
    values.peek()
    wrapper = _WRAPPER.match(values.text, values.position)
    in_list = bool(wrapper) or values.peek() == "["
    values.position = wrapper.end() if wrapper else values.position + in_list
    while values.peek() not in ("", "]"):
        table.add(len(table) + 1, *values.take())
    for closing in "]" * in_list + "}" * bool(wrapper):
        if values.peek() != closing:
            raise RowProblem(f"bad JSON: expected {closing} to end the list of rows")
        values.position += 1
    if values.peek():
        raise RowProblem("bad JSON: more follows the list of rows")


class _Values:
    """Walks JSON values a chunk at a time. Read as Latin-1, a character's offset is its byte's."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = 0
        self.text = file.read(2**20).decode("latin-1")
        self.position = 3 if self.text.startswith("\xef\xbb\xbf") else 0

    @property
    def offset(self) -> int:
        return self._start + self.position

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self.text, self.position)
            assert separators is not None
            self.position = separators.end()
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def peek_on_line(self) -> str:
        return self.text[self.position : self.position + 8].lstrip(" \t,")[:1]

    def take(self) -> tuple[int, bytes]:
        while True:
            try:
                _, end = _DECODER.raw_decode(self.text, self.position)
                break
            except RecursionError:
                raise RowProblem(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if len(self.text) - self.position > MAX_ROW_BYTES:
                    raise RowProblem(TOO_LARGE) from None
                if not (cut_off and self._read_more()):
                    self.position = error.pos
                    raise RowProblem(f"bad JSON: {_reason(error)}") from None
        start, content = self.offset, self.text[self.position : end].encode("latin-1")
        self.position = end
        return start, content

    def _read_more(self) -> bool:
        chunk = self._file.read(max(2**20, len(self.text) - self.position))
        if chunk:
            self._start += self.position
            self.text = self.text[self.position :] + chunk.decode("latin-1")
            self.position = 0
        return bool(chunk)


def _line_at(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        chunks = (file.read(min(2**20, offset - start)) for start in range(0, offset, 2**20))
        return 1 + sum(chunk.count(b"\n") for chunk in chunks)
