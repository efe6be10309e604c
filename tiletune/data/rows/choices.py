"""The options of a multiple-choice question, which an answer such as "B" means nothing without."""

import re
from string import ascii_uppercase
from typing import Any

from tiletune.data.rows.cells import LIST_OR_OBJECT, as_text, is_empty, unpacked
from tiletune.data.rows.conversation import RowProblem, Turn

_LETTER = re.compile(
    r"\A\W*([A-Za-z])\W*\Z|\A\(?([A-Z])[.):]\s|(?i:answer(?: is|:)|<answer>)\s*\(?([A-Z])\b(?! \w)"
)
_POSITION = re.compile(r"\s*[0-9]{1,2}\s*")


def with_options(turns: list[Turn], cell: Any) -> list[Turn] | None:
    """The options after the last question. None if it has them, or the answer stands alone."""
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
