"""Refuses to take a cell for a plain question, answer or caption where it may be more."""

import re
from typing import Any

from tiletune.data.conversation import RowProblem
from tiletune.data.formats.cells import LIST_OR_OBJECT, ListText, is_empty, unpacked
from tiletune.data.formats.columns import HINTS, Row, UnclearColumns, plain_name
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.data.formats.messages import is_chat, is_parts

_TEMPLATE_MARKER = re.compile(
    r"<\|(im_start|im_end|eot_id|start_header_id|begin_of_text|endoftext|user|assistant|end)\|>"
    r"|<(end_of_utterance|start_of_turn|end_of_turn)>|\[/?INST\]"
    r"|\A[#\s]*(assistant:|(user|human):(?=[\s\S]*\bassistant:))|\A<s>(?![\s\S]*</s>.)",
    re.IGNORECASE,
)
_IMAGE_TAG = re.compile(r"<\|?image(_pad)?\|?>")
_WORD = re.compile(r"[^\W\de]")
_PURPOSEFUL = re.compile("|".join((*HINTS["question"], *HINTS["answer"], "description|solution")))


def from_text(row: Row, name: str) -> Any:
    """The cell of a question or an answer. A list that is written as text becomes that list."""
    cell, is_answer = row.cells[name], name not in row.roles["asking"]
    is_plain = type(cell) is str and cell[:1].isalnum() and "." not in cell[-6:-2]
    if is_plain and "<" not in cell and ":" not in cell and "[" not in cell:  # fast path
        return cell
    inner = cell if "question" in row.stated else unpacked(cell, ("{}",))
    if name in row.roles["question"] and isinstance(inner, dict) and "type" not in inner:
        raise UnclearColumns(f"the question in column {name!r} is an object")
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
    items = unpacked(cell)
    if is_answer and items is cell and cell[:2] + cell[-2:] == "['']":  # as NumPy prints it
        raise RowProblem(f"the answer is the list {cell!r:.60}, without commas. Write it as JSON")
    is_list = _is_list(cell, name) if is_answer else isinstance(items, list) and is_parts(items)
    return items if is_chat(items) or (is_list and (is_answer or items)) else cell


def _is_list(text: str, column: str) -> bool:
    """JSON text may be the very answer to learn. Python's ['a'] is a list that was saved badly."""
    return isinstance(text, ListText) or text[:2] == "['" or plain_name(column) == "captions"


def check_caption(row: Row, name: str) -> None:
    """A column is a caption only by its name, so the row must allow no other meaning."""
    inner = unpacked(cell := row.cells[name], LIST_OR_OBJECT)
    is_json = inner is not cell and ("{" in cell or ('"' in cell and not _is_list(cell, name)))
    if is_json or is_chat(inner) or (isinstance(inner, dict) and "question" in inner):
        raise UnclearColumns(f"column {name!r} holds a structure, which may be more than an answer")
    for other in () if "caption" in name.lower() else row.roles["beside_caption"]:
        if other == name or (value := row.cells[other]) == cell or looks_like_image(value):
            continue
        # A number can answer a question or go with a number, but is no rival to a statement.
        is_statement = _WORD.search(str(cell)) and not str(cell).rstrip().endswith("?")
        is_text = isinstance(value, str) and _WORD.search(value)
        if _PURPOSEFUL.search(other.lower()) or is_text or not (is_statement or is_empty(value)):
            raise UnclearColumns(f"{name!r} may be no caption, since the row also has {other!r}")
