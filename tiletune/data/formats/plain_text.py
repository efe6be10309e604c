"""Refuses text that is unfit to train on, or may be more than a question, answer or caption."""

import re
from typing import Any

from tiletune.data.conversation import MAX_CHARACTERS, MAX_IMAGES, RowProblem, Turn
from tiletune.data.formats.cells import LIST_OR_OBJECT, ListText, check_unicode, is_empty, unpacked
from tiletune.data.formats.columns import HINTS, Row, UnclearColumns, is_bookkeeping, plain_name
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.data.formats.messages import is_chat, is_parts
from tiletune.data.formats.paths import leaves

_TEMPLATE_MARKER = re.compile(
    r"<\|(im_start|im_end|eot_id|start_header_id|begin_of_text|endoftext|user|assistant|end)\|>"
    r"|<(end_of_utterance|start_of_turn|end_of_turn)>|\[/?INST\]"
    r"|\A[#\s]*(assistant:|(user|human):(?=[\s\S]*\bassistant:))|\A<s>(?![\s\S]*</s>.)",
    re.IGNORECASE,
)
_IMAGE_TAG = re.compile(r"<\|?image(_pad)?\|?>")
_NUMPY_LIST = re.compile(r"""\[(('[^']*'|"[^"]*")\s+)+('[^']*'|"[^"]*")\]""")
QUESTION_NAME = re.compile(HINTS["question"][0], re.IGNORECASE)
_WORD = re.compile(r"[^\W\de]")
_COUNT = re.compile(r"\d+|True|False")
_PURPOSEFUL = re.compile("|".join((*HINTS["question"], *HINTS["answer"], "description|solution")))


def from_text(row: Row, name: str) -> Any:
    """The cell of a question or an answer. A list that is written as text becomes that list."""
    cell, is_answer = row.cells[name], name not in row.roles["asking"]
    is_plain = type(cell) is str and cell[:1].isalnum() and "." not in cell[-6:-2]
    if is_plain and "<" not in cell and ":" not in cell and "[" not in cell:  # fast path
        return cell
    is_stated = ("answer" if is_answer else "question") in row.stated
    if isinstance(inner := cell if is_stated else unpacked(cell, ("{}",)), dict):
        if name in row.roles["question"] and "type" not in inner:
            raise UnclearColumns(f"the question in column {name!r} is an object")
        if is_answer and not is_stated and {"chosen", "rejected"} <= inner.keys():
            raise UnclearColumns(f"column {name!r} holds a preference pair")
    if not isinstance(cell, str):
        return cell
    if marker := _TEMPLATE_MARKER.search(cell):
        cause = f"column {name!r} already has a chat template's markers, such as {marker[0]!r}"
        raise RowProblem(f"{cause}. Remove them. To keep them as text, write the row as messages")
    if is_answer and (tag := _IMAGE_TAG.search(cell)):
        raise RowProblem(f"the answer has the placeholder {tag[0]}. Move it to the question")
    if looks_like_image(cell) and row.finder.find_local(cell):
        raise UnclearColumns(f"column {name!r} holds an image, not text")
    if cell[:1] != "[":
        return cell
    items = unpacked(cell, python="'" in cell)  # Python would read [1,000] as [1, 0]
    if is_answer and _NUMPY_LIST.fullmatch(cell):
        raise RowProblem(f"the answer is the list {cell!r:.60}, without commas. Write it as JSON")
    is_list = isinstance(items, list) and (_is_list(cell, name) if is_answer else is_parts(items))
    return items if is_chat(items) or (is_list and (is_answer or items)) else cell


def _is_list(text: str, column: str) -> bool:
    """JSON text may be the very answer to learn. Python's ['a'] is a list that was saved badly."""
    return isinstance(text, ListText) or text[:2] == "['" or plain_name(column) == "captions"


def check_caption(row: Row, name: str) -> None:
    """A column is a caption only by its name, so the row must allow no other meaning."""
    inner = unpacked(cell := row.cells[name], LIST_OR_OBJECT, python="'" in str(cell))
    is_json = inner is not cell and ("{" in cell or ('"' in cell and not _is_list(cell, name)))
    if (is_json and inner) or is_chat(inner) or (isinstance(inner, dict) and "question" in inner):
        raise UnclearColumns(f"column {name!r} holds a structure, which may be more than an answer")
    is_asked = any(map(QUESTION_NAME.search, row.roles["beside_caption"] + row.roles["asking"]))
    for other in row.roles["beside_caption"] if is_asked or "caption" not in name.lower() else ():
        if other == name or (value := row.cells[other]) == cell or looks_like_image(value):
            continue
        # A count may answer "Count the dogs." A score, such as 0.3, is no rival to a statement.
        is_statement = _WORD.search(str(cell)) and not str(cell).rstrip().endswith("?")
        values = (v for p, v in leaves(value, other, looks_like_image) if not is_bookkeeping(p))
        is_rival = any(
            _COUNT.fullmatch(str(v)) or (isinstance(v, str) and _WORD.search(v)) for v in values
        )
        if _PURPOSEFUL.search(other.lower()) or is_rival or not (is_statement or is_empty(value)):
            raise UnclearColumns(f"{name!r} may be no caption, since the row also has {other!r}")


def check_turns(turns: list[Turn], placeholders: re.Pattern[str]) -> int:
    """Refuse what cannot be trained on. Returns the number of images."""
    images = characters = 0
    asked = answered = False
    for number, (role, parts, supervised, tool_use) in enumerate(turns, start=1):
        blank = not tool_use
        characters += len(tool_use)
        for part in parts:
            if isinstance(part, str):
                characters += len(part)
                blank = blank and part.isspace()
                if not part.isascii():
                    check_unicode(part)
                if supervised and "<" in part and (tag := placeholders.match(part)):
                    raise RowProblem(f"the answer has the placeholder {tag[0]:.40}. Fill it in")
            else:
                images += 1
                blank = False
        if supervised and blank:
            raise RowProblem(f"the answer is empty (turn {number})")
        asked = asked or (role == "user" and not blank)
        answered = answered or supervised
    if not answered:
        has_answer = any(turn.role == "assistant" for turn in turns)
        raise RowProblem("no assistant turn to train on" if has_answer else "no assistant turn")
    if not asked:
        raise RowProblem("no user turn with a question or an image")
    if images > MAX_IMAGES:
        raise RowProblem(f"more than the limit of {MAX_IMAGES} images")
    if characters > MAX_CHARACTERS:
        raise RowProblem(f"{characters:,} characters of text, over the limit of {MAX_CHARACTERS:,}")
    return images
