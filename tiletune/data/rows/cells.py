"""One cell's value as text or as a list, whichever container it came from."""

import ast
import datetime
import decimal
import math
from typing import Any

from tiletune.data.rows.conversation import MAX_CHARACTERS, RowProblem
from tiletune.data.rows.json_text import parse_json

LIST_OR_OBJECT = ("[]", "{}")


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, list):
        return not cell
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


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


def unpacked(cell: Any, brackets: tuple[str, ...] = ("[]",)) -> Any:
    """The list that a cell spells out, in JSON or as pandas writes it. Otherwise the cell."""
    if not isinstance(cell, str) or cell.lstrip()[:1] + cell.rstrip()[-1:] not in brackets:
        return cell
    try:
        return parse_json(cell)
    except RowProblem:
        pass
    try:
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        is_safe = len(cell) <= MAX_CHARACTERS and "' '" not in cell and "'\n '" not in cell
        return ast.literal_eval(cell.strip()) if is_safe else cell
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
        raise RowProblem(
            f"the text has half a character, {text[error.start]!a}, as when an emoji is cut in "
            "two. Remove it"
        ) from None
