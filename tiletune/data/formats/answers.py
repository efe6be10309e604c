"""A row's answer: one text, several accepted answers, or one option of a multiple choice."""

import re
from collections import Counter
from string import ascii_uppercase
from typing import Any

from tiletune.data.conversation import RowProblem, Turn
from tiletune.data.formats.cells import LIST_OR_OBJECT, Number, as_json, as_text, is_empty, unpacked
from tiletune.data.formats.columns import plain_name
from tiletune.data.formats.messages import is_chat, is_parts

_LETTER = re.compile(
    r"\A\W*([A-Za-z])\W*\Z|\A\(?([A-Z])[.):]\s|(?i:answer(?: is|:)|<answer>)\s*\(?([A-Z])\b(?! \w)"
)
_POSITION = re.compile(r"\s*[0-9]{1,2}\s*")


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
    """The answer to train on, by default the most frequent, and all accepted answers."""
    if answer is None:
        votes = Counter(accepted)
        return max(votes, key=votes.__getitem__, default=None), tuple(votes)
    return answer, tuple(dict.fromkeys((*accepted_texts(answer), *accepted))) if accepted else ()


def written_list(cell: list[Any], lists_are_answers: bool) -> str:
    # Earlier one-item lists were read as their item, so training on this as JSON would conflict.
    if not lists_are_answers and not any(isinstance(item, list | dict) for item in cell):
        raise RowProblem(
            f"the answer is the list {cell!r:.60}, unlike those of the first rows. Write it as a "
            "string, or move such a row to the top to have every list trained on as JSON"
        )
    return as_json(cell)


def with_options(turns: list[Turn], cell: Any) -> list[Turn] | None:
    """Append multiple-choice options to the last question.

    None if the prompt already has them, or if the answer does not refer to one by its label.
    """
    options = _by_label(unpacked(cell, LIST_OR_OBJECT))
    asked = [index for index, turn in enumerate(turns) if turn.role == "user"]
    answer = next((turn.text for turn in reversed(turns) if turn.supervised), "").strip()
    if not asked or not options or answer in options.values():
        return None
    prompt = "\n".join(turn.text for turn in turns if turn.role != "assistant")
    shown = all(text.strip() in prompt for text in options.values())
    letter = _LETTER.search(answer)
    label = answer if answer in options else letter and "".join(letter.groups("")).upper()
    if not label:
        if _POSITION.fullmatch(answer) and int(answer) <= len(options) and not shown:
            raise RowProblem(
                f"the answer {answer} seems to be a position among the options, which may count "
                "from 0 or from 1. Write the option's letter or its text"
            )
        return None
    if shown and re.search(rf"\b{re.escape(label)}\b", prompt, re.IGNORECASE):
        return None
    if label not in options and "" not in options:
        raise RowProblem(f"the answer is {label}, but the options end at {list(options)[-1]}")
    lines = (
        text if not name or re.match(rf"\(?{re.escape(name)}[.):]\s", text) else f"{name}. {text}"
        for name, text in options.items()
    )
    parts = list(turns[asked[-1]].parts)
    question = parts.pop() if parts and isinstance(parts[-1], str) else ""
    question = "\n".join((str(question), *lines) if question else lines)
    return [*turns[: asked[-1]], Turn("user", (*parts, question)), *turns[asked[-1] + 1 :]]


def _label_order(option: tuple[Any, Any]) -> tuple[int, str]:
    """Puts A before B, and 2 before 10."""
    return len(str(option[0])), str(option[0]).upper()


def _by_label(options: Any) -> dict[str, str]:
    if isinstance(options, dict) and {"label", "text"} <= options.keys():  # as in ARC
        options = dict(zip(options["label"] or (), options["text"] or (), strict=False))
    elif isinstance(options, list):
        options = dict(zip(ascii_uppercase, options, strict=False))
    elif not isinstance(options, dict):
        options = {"": options}  # already written out
    return {
        str(label).upper(): as_text(text, "an option")
        for label, text in sorted(options.items(), key=_label_order)
        if not is_empty(text)
    }
