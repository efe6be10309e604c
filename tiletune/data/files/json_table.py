"""JSON files: a row per line, one list of rows, or indented rows one after another."""

import json
import re
from pathlib import Path
from typing import Any, BinaryIO

from tiletune.data.files.text_table import TOO_LARGE, TextTable, lines
from tiletune.data.rows.conversation import MAX_ROW_BYTES, RowProblem
from tiletune.data.rows.json_text import TOO_DEEP, parse_json, reason_of
from tiletune.errors import UserError

_ROW_KEYS = {"data", "rows", "records", "items", "examples", "samples", "annotations", "train"}
_BLANK = " \t\r\n\x1a\ufeff".encode()
_GAP = re.compile(r"[ \t\r\n,:\x1a\xef\xbb\xbf]*")
_LIST_THEN_LIST = re.compile(r"\[[^\n]*\][ \t\r]*\n\s*\[")
# Streaming parsers give no offsets, refuse NaN and turn 1e-05 into 0.00001, so json finds the rows.
_DECODER = json.JSONDecoder(parse_int=len, strict=False)


def open_json(path: Path, name: str, *, one_document: bool) -> dict[str, TextTable]:
    """The file's lists by key, if it is one object that holds rows. Otherwise its rows, as "data".

    The content decides how rows are laid out, since .json and .jsonl are often mixed up.
    """
    with path.open("rb") as file:
        values = _Values(path, file)
        try:
            if lists := _lists(values, one_document):
                return lists
        except RowProblem as problem:
            raise UserError(
                f"{name}:{len(values.table) + 1}: {problem}, on line {values.line}. "
                "The rows after it cannot be told apart, so it has to be repaired."
            ) from None
        file.seek(0)
        table = TextTable(path, parse_json)
        for number, (start, line) in enumerate(lines(file), start=1):
            if line.lstrip(_BLANK):
                table.add(number, start, line)
    return {"data": table}


def _lists(values: "_Values", one_document: bool) -> dict[str, TextTable]:
    """Nothing if each line is a row."""
    opening, first_line = values.peek(), values.line
    if opening == "[" and not _LIST_THEN_LIST.match(values.text, values.position):
        rows = values.rows("]")
        if values.peek():
            raise RowProblem("bad JSON: more follows the list of rows")
        return {"data": rows}
    if opening != "{":
        return {}
    lists, key = {}, ""
    try:
        values.position += 1
        while values.peek() != "}":
            key = str(values.take()[0]).lower()
            if values.peek() == "[":
                lists[key] = values.rows("]")
            else:
                values.take()
    except RowProblem:
        if one_document and key in _ROW_KEYS:
            raise
        return {}
    one_line = values.line == first_line
    values.position += 1
    following = values.peek()
    holds_rows = _ROW_KEYS & lists.keys() and not {"messages", "conversations"} & lists.keys()
    if holds_rows and not following and (one_document or not one_line):
        return lists
    if one_line and (following != "{" or values.line > first_line):
        return {}
    values.rewind()
    return {"data": values.rows("")}


class _Values:
    """Decodes a chunk at a time. Read as Latin-1, a character's offset is its byte's."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.rewind()

    def rewind(self) -> None:
        self.text, self.position, self._lines = "", 0, 1
        self._start = self._file.seek(0)
        self.table = TextTable(self._path, parse_json)

    @property
    def line(self) -> int:
        return self._lines + self.text.count("\n", 0, self.position)

    def rows(self, closing: str) -> TextTable:
        self.table = TextTable(self._path, parse_json)
        self.position += len(closing)
        while (following := self.peek()) != closing:
            if not following:
                raise RowProblem("bad JSON: expected ] to end the list of rows")
            self.table.add(len(self.table) + 1, *self.take()[1:])
        self.position += 1
        return self.table

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while gap := _GAP.match(self.text, self.position):
            self.position = gap.end()
            if self.position + 64 < len(self.text) or not self._read_more():
                break
        return self.text[self.position : self.position + 1]

    def take(self) -> tuple[Any, int, bytes]:
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except RecursionError:
            raise RowProblem(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            if len(self.text) - self.position > MAX_ROW_BYTES:
                raise RowProblem(TOO_LARGE) from None
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
            if cut_off and self._read_more():
                return self.take()
            self.position = error.pos
            raise RowProblem(f"bad JSON: {reason_of(error)}") from None
        start, self.position = self.position, end
        return value, self._start + start, self.text[start:end].encode("latin-1")

    def _read_more(self) -> bool:
        chunk = self._file.read(max(2**20, len(self.text) - self.position))
        if chunk:
            self._lines, self._start = self.line, self._start + self.position
            self.text, self.position = self.text[self.position :] + chunk.decode("latin-1"), 0
        return bool(chunk)
