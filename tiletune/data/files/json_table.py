"""JSON files: a row per line, one list of rows, or indented rows one after another."""

import json
import re
from io import BufferedReader
from pathlib import Path
from typing import Any

from tiletune.data.files.text_table import TOO_LARGE, TextTable, lines
from tiletune.data.rows.conversation import MAX_ROW_BYTES, RowProblem
from tiletune.data.rows.json_text import TOO_DEEP, parse_json, reason_of
from tiletune.errors import UserError

_ROW_KEYS = {"data", "rows", "records", "items", "examples", "samples", "annotations", "train"}
_BLANK = " \t\r\n\x1a\ufeff".encode()
_LIST_THEN_LIST = re.compile(rb"\[[^\n]*\][ \t\r]*\n\s*\[")
# Streaming parsers give no offsets, refuse NaN and turn 1e-05 into 0.00001, so json finds the rows.
_DECODER = json.JSONDecoder(parse_int=len, strict=False)


def open_json(path: Path, name: str, *, one_document: bool) -> dict[str, TextTable]:
    """The file's lists by key, if it is one object that holds rows. Otherwise its rows, as "data".

    The content decides how rows are laid out, since .json and .jsonl are often mixed up.
    """
    lists: dict[str, TextTable] = {}
    with path.open("rb") as file:
        try:
            if _index_document(file, lists, one_document):
                return lists
        except RowProblem as problem:
            offset, _ = file.tell(), file.seek(0)
            number = sum(start <= offset for start, _ in lines(file))
            raise UserError(
                f"{name}:{len(lists.popitem()[1]) + 1}: {problem}, on line {number}. "
                "The rows after it cannot be told apart, so it has to be repaired."
            ) from None
        file.seek(0)
        table = TextTable(path, parse_json)
        for number, (start, line) in enumerate(lines(file), start=1):
            if line.lstrip(_BLANK):
                table.add(number, start, line)
    return {"data": table}


def _index_document(file: BufferedReader, lists: dict[str, TextTable], one_document: bool) -> bool:
    """False if each line is a row."""

    def index(key: str, closing: bytes) -> None:
        table = lists[key] = TextTable(Path(file.name), parse_json)
        file.read(len(closing))
        while (following := _peek(file)) != closing:
            if not following:
                raise RowProblem("bad JSON: expected ] to end the list of rows")
            table.add(len(table) + 1, file.tell(), _take(file)[1])
        file.read(1)

    opening, start, head = _peek(file), file.tell(), file.read(2**20)
    file.seek(start)
    if opening == b"[" and not _LIST_THEN_LIST.match(head):
        index("data", b"]")
        if _peek(file):
            raise RowProblem("bad JSON: more follows the list of rows")
        return True
    key = ""
    if file.read(1) != b"{":
        return False
    try:
        while _peek(file) != b"}":
            key = str(_take(file)[0]).lower()
            if _peek(file) == b"[":
                index(key, b"]")
            else:
                _take(file)
    except RowProblem:
        if one_document and key in _ROW_KEYS & lists.keys():
            raise
        return False
    end, following = file.seek(1, 1), _peek(file)
    line_end = start + head.index(b"\n") if b"\n" in head else max(end, start + len(head))
    holds_rows = _ROW_KEYS & lists.keys() and not {"messages", "conversations"} & lists.keys()
    if holds_rows and not following and (one_document or end > line_end):
        return True
    if end <= line_end and (following != b"{" or file.tell() > line_end):
        return False
    file.seek(start)
    lists.clear()
    index("data", b"")
    return True


def _peek(file: BufferedReader) -> bytes:
    """The first byte of the next value, or nothing at the end of the file."""
    while (ahead := file.peek(1)[:16]) and ahead[0] in _BLANK + b",:":
        file.read(len(ahead) - len(ahead.lstrip(_BLANK + b",:")))
    return ahead[:1]


def _take(file: BufferedReader, size: int = 2**11) -> tuple[Any, bytes]:
    start, content = file.tell(), file.read(size)
    try:
        value, end = _DECODER.raw_decode(content.decode("latin-1"))  # so that offsets count bytes
        if end == size:  # a number may go on
            raise json.JSONDecodeError("Unterminated", "", 0)
    except RecursionError:
        raise RowProblem(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        may_go_on = error.msg.startswith("Unterminated") or error.pos > size - 16
        if may_go_on and len(content) == size <= MAX_ROW_BYTES:
            file.seek(start)
            return _take(file, 4 * size)
        file.seek(start + error.pos)
        too_large = may_go_on and len(content) > MAX_ROW_BYTES
        raise RowProblem(TOO_LARGE if too_large else f"bad JSON: {reason_of(error)}") from None
    file.seek(start + end)
    return value, content[:end]
