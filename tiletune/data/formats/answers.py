"""A row's answer: one text, several accepted answers, or one option of a multiple choice."""

import re
from collections import Counter
from string import ascii_uppercase
from typing import Any

from tiletune.data.conversation import RowProblem, Turn
from tiletune.data.formats.cells import LIST_OR_OBJECT, Number, as_json, as_text, is_empty, unpacked
from tiletune.data.formats.columns import Row, plain_name
from tiletune.data.formats.messages import is_chat, is_json_answer, is_parts

_LETTER = re.compile(
    r"\A\W*([A-Za-z])\W*\Z|\A\(?([A-Z])[.):]\s|(?i:answer(?: is|:)|<answer>)\s*\(?([A-Z])\b(?! \w)"
)
_ANSWER_NAME = re.compile(r"(?i)(\w*_)?(answer|target|truth|gt|label|caption|text|description)s?")
_POSITION = re.compile(r"\s*[0-9]{1,2}\s*")


def is_structure(cell: Any, column: str, row: Row) -> bool:
    """Whether the cell is a list that is one answer as a whole, rather than several right ones."""
    if not isinstance(cell, list) or not cell or is_chat(cell) or is_parts(cell):
        return False
    if any(item and isinstance(item, list | dict) and not _is_vote(item) for item in cell):
        return True
    name, stated = plain_name(column), "answer" in row.stated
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


def _texts(cell: Any) -> tuple[str, ...]:
    items = cell if isinstance(cell, list) else [cell]
    items = [i.get("answer", i.get("text", i)) if isinstance(i, dict) else i for i in items]
    return tuple(as_text(item, "an answer") for item in items if not is_empty(item))


def listed_answer(
    row: Row, name: str, cell: Any, lists_are_answers: bool
) -> tuple[Any, tuple[str, ...]]:
    """The answer to train on, by default the most frequent, and all accepted answers."""
    accepted, stated = _texts(unpacked(row.take("answers"))), "answer" in row.stated
    if isinstance(cell, dict) and accepted and is_json_answer(cell):
        cell = as_json(cell)  # as in the predictions of `eval`
    elif isinstance(cell, list) and not (is_chat(cell) or (cell and is_parts(cell))):
        cause, is_json = f"the answer is the list {cell!r:.60}", is_structure(cell, name, row)
        if lists_are_answers or (is_json and any(isinstance(i, list | dict) for i in cell)):
            cell = as_json(cell)
        elif is_json:  # earlier one-item lists were read as their item
            raise RowProblem(f"{cause}. To train on every list as JSON, move this row to the top")
        elif cell and row.roles["answer"] and not stated and len({*accepted, *_texts(cell)}) > 1:
            remedy = f"If each item is a right answer, set {row.finder.key}.columns.answer={name}"
            raise RowProblem(f"{cause}. {remedy}. To train on it as JSON, call the column 'output'")
        else:
            cell, accepted = None, accepted + _texts(cell)
    if is_empty(cell):
        votes = Counter(accepted)
        return max(votes, key=votes.__getitem__, default=None), tuple(votes)
    return cell, tuple(dict.fromkeys((*_texts(cell), *accepted))) if accepted else ()


def is_one_hot(row: Row) -> bool:
    names = row.roles["classes"]
    return bool(names) and all(str(row.cells[n]).strip() in ("0", "1", "0.0", "1.0") for n in names)


def one_hot_classes(row: Row) -> str:
    names, key = row.roles["classes"], f"{row.finder.key}.columns.answer"
    if "answer" not in row.stated and (name := next(filter(_ANSWER_NAME.fullmatch, names), None)):
        cause = f"{name!r} may be the answer or a one-hot class"
        raise RowProblem(f"{cause}. For the answer, set {key}={name}. For the classes, {key}=''")
    row.read += names
    return ", ".join(name for name in names if float(row.cells[name]))


def option_forms(row: Row, turns: list[Turn]) -> list[str]:
    """The ways in which the answer could name an option: by "text", "letter" or "position"."""
    options, answer = _options(row)[1], _last_answer(turns)
    forms = {"text": answer in options.values(), "letter": _label_in(answer, options) in options}
    forms["position"] = bool(_POSITION.fullmatch(answer)) and int(answer) <= len(options)
    return [form for form, fits in forms.items() if fits and options]


def with_options(row: Row, turns: list[Turn], form: str) -> list[Turn]:
    """Append the options to the last question, if it lacks them and the answer is a label.

    `form` is how most rows name their option. It decides where 2 or B is also an option's text.
    """
    (columns, options), answer = _options(row), _last_answer(turns)
    asked = [index for index, turn in enumerate(turns) if turn.role == "user"]
    forms = option_forms(row, turns)
    if not asked or not options or ("text" in forms and (form == "text" or form not in forms)):
        return turns
    prompt = "\n".join(turn.text for turn in turns if turn.role != "assistant")
    shown = all(text.strip() in prompt for text in options.values())
    label = _label_in(answer, options)
    if not label and "position" in forms and not shown:
        cause = f"the answer {answer} is an option's position, which may count from 0 or from 1"
        raise RowProblem(f"{cause}. Write the option's letter or its text")
    if not label or (shown and re.search(rf"\b{re.escape(label)}\b", prompt, re.IGNORECASE)):
        return turns
    if label not in options and "" not in options:
        raise RowProblem(f"the answer is {label}, but the options end at {list(options)[-1]}")
    lines = (
        text if not name or re.match(rf"\(?{re.escape(name)}[.):]\s", text) else f"{name}. {text}"
        for name, text in options.items()
    )
    parts = list(turns[asked[-1]].parts)
    question = parts.pop() if parts and isinstance(parts[-1], str) else ""
    question = "\n".join((str(question), *lines) if question else lines)
    row.read += columns
    return [*turns[: asked[-1]], Turn("user", (*parts, question)), *turns[asked[-1] + 1 :]]


def _last_answer(turns: list[Turn]) -> str:
    return next((turn.text for turn in reversed(turns) if turn.supervised), "").strip()


def _label_in(answer: str, options: dict[str, str]) -> str | None:
    letter = _LETTER.search(answer)
    return answer if answer in options else letter and "".join(letter.groups("")).upper()


def _options(row: Row) -> tuple[tuple[str, ...], dict[str, str]]:
    """The columns that hold the options, and each option's text by its label."""
    columns = tuple(name for name in row.roles["options"] if not is_empty(row.cells[name]))[:1]
    singles = {name.strip()[-1]: row.cells[name] for name in row.roles["option"]}
    singles = {} if is_one_hot(row) else singles  # the classes may be letters
    options = unpacked(row.cells[columns[0]], LIST_OR_OBJECT) if columns else singles
    if isinstance(options, dict) and {"label", "text"} <= options.keys():  # as in ARC
        options = dict(zip(map(str, options["label"] or ()), options["text"] or (), strict=False))
    elif isinstance(options, list):
        options = dict(zip(ascii_uppercase, options, strict=False))
    elif not isinstance(options, dict):
        options = {"": options}  # already written out
    texts = {str(k).upper(): as_text(v, "an option") for k, v in options.items() if not is_empty(v)}
    labels = sorted(texts, key=lambda label: (len(label), label))  # A before B, and 2 before 10
    return columns or row.roles["option"], {label: texts[label] for label in labels}
