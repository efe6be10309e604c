"""JSON text as values and back, with every number as it was typed."""

import datetime
import decimal
import json
import math
from typing import Any

from tiletune.data.rows.conversation import MAX_NESTING, RowProblem

TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class Number(str):
    """The answer 1.50 is not 1.5."""

    __slots__ = ()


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
        level = [item for items in children if not isinstance(items, str) for item in items]
        level = [item for item in level if isinstance(item, dict | list)]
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
