"""A flat row's answer: text, a structure to be written as JSON, or a list of accepted answers."""

from collections import Counter
from typing import Any

from tiletune.data.rows.cells import as_text, is_empty
from tiletune.data.rows.columns import plain_name
from tiletune.data.rows.conversation import RowProblem
from tiletune.data.rows.json_text import Number, as_json
from tiletune.data.rows.messages import is_chat, is_parts


def is_structure(cell: Any, column: str, stated: bool) -> bool:
    """Whether the cell is a list that is one answer as a whole, rather than several right ones."""
    if not isinstance(cell, list) or not cell or is_chat(cell) or is_parts(cell):
        return False
    if any(item and isinstance(item, list | dict) and not _is_vote(item) for item in cell):
        return True
    name = plain_name(column)
    if len(cell) == 1 or _is_vote(cell[0]) or (stated and "answer" in name):
        return False
    if all(isinstance(item, Number | int | float) for item in cell):  # such as a bounding box
        return True
    is_output = name in ("response", "output", "completion")
    return is_output and not stated and any(item != cell[0] for item in cell)


def _is_vote(item: Any) -> bool:
    """VQAv2 wraps each accepted answer in a record."""
    if not isinstance(item, dict):
        return False
    if "answer" in item:
        return all(str(field).startswith("answer") or field == "raw_answer" for field in item)
    return "text" in item and item.keys() <= {"text", "answer_start"}


def accepted_texts(cell: Any) -> tuple[str, ...]:
    items = cell if isinstance(cell, list) else [cell]
    items = [
        item.get("answer", item.get("text", item)) if isinstance(item, dict) else item
        for item in items
    ]
    return tuple(as_text(item, "an answer") for item in items if not is_empty(item))


def with_accepted(answer: Any, accepted: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """The answer to train on, by default the most frequent, and all right ones."""
    if answer is None:
        votes = Counter(accepted)
        return max(votes, key=votes.__getitem__, default=None), tuple(votes)
    return answer, tuple(dict.fromkeys((*accepted_texts(answer), *accepted))) if accepted else ()


def written_list(cell: list[Any], lists_are_answers: bool) -> str:
    # Lists of one item have been read as that item, so the two would be trained inconsistently.
    if not lists_are_answers and not any(isinstance(item, list | dict) for item in cell):
        raise RowProblem(
            f"the answer is the list {cell!r:.60}, unlike those of the first rows. Write it as a "
            "string, or move such a row to the top to have every list trained on as JSON"
        )
    return as_json(cell)
