"""A cell's value as text, as a list or as JSON."""

import ast
import datetime
import decimal
import json
import math
from typing import Any

from tiletune.data.conversation import MAX_CHARACTERS, MAX_NESTING, RowProblem

TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
LIST_OR_OBJECT = ("[]", "{}")


class Number(str):
    """A JSON number kept as it was written, since the answer 1.50 is not 1.5."""

    __slots__ = ()


class ListText(str):
    """A CSV cell in brackets. CSV has no other way to write a list."""


# NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False
)


def parse_json(text: str) -> Any:
    text = text.rstrip(" \t\r\n,\x1a")
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip(" \t\r\n")))
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise RowProblem(f"bad JSON at character {error.pos + 1}: {reason_of(error)}") from None
    except RecursionError:
        raise RowProblem(TOO_DEEP) from None
    if end > 2 * MAX_NESTING and text.count("]") + text.count("}") > MAX_NESTING:
        _check_nesting(value)
    return value


def reason_of(error: json.JSONDecodeError) -> str:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 20]
    return f"{reason} at {found!a}" if found else "the row is cut short"


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in children for item in items if isinstance(item, dict | list)]
    if level:
        raise RowProblem(TOO_DEEP)


def as_json(value: Any) -> str:
    """On one line, keys in their order, a space after each comma and colon, accents unescaped."""
    if isinstance(value, dict):
        members = (f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, Number | decimal.Decimal):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, datetime.date | datetime.time):
        value = str(value)
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise RowProblem(f"JSON cannot hold the value {value!r:.60}. Write it as text") from None


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any, what: str) -> str:
    if isinstance(cell, str):
        return cell
    if is_empty(cell):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(cell)
    raise RowProblem(f"{what} should be text, but is {cell!r:.60}")


def unpacked(cell: Any, brackets: tuple[str, ...] = ("[]",), python: bool = True) -> Any:
    """Parse a string that holds a list, in JSON or, with `python`, as pandas writes it."""
    if not isinstance(cell, str) or cell.lstrip()[:1] + cell.rstrip()[-1:] not in brackets:
        return cell
    try:
        return parse_json(cell)
    except RowProblem:
        pass
    try:
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        is_safe = len(cell) <= MAX_CHARACTERS and "' '" not in cell and "'\n '" not in cell
        return ast.literal_eval(cell.strip()) if python and is_safe else cell
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell


def as_items(cell: Any) -> list[Any]:
    """A cell that holds one value or a list of them."""
    cell = unpacked(cell, LIST_OR_OBJECT)
    return cell if isinstance(cell, list) else [] if is_empty(cell) else [cell]


def as_list(cell: Any, what: str) -> list[Any]:
    cell = unpacked(cell)
    if isinstance(cell, list):
        return cell
    if isinstance(cell, dict) and cell and all(isinstance(v, list) for v in cell.values()):
        # Older releases of `datasets` store a list of records as a record of lists.
        return [dict(zip(cell, row, strict=True)) for row in zip(*cell.values(), strict=False)]
    raise RowProblem(f"{what} should be a list, but is {cell!r:.60}")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"the text has half a character, {text[error.start]!a}"
        raise RowProblem(f"{cause}, as when an emoji is cut in two. Remove it") from None
