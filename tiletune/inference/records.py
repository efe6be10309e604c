"""A row as a line of predictions.jsonl: its own columns, and all that was asked of the model."""

import json
import os
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from tiletune.data.conversation import Conversation, Excerpt, ImageRef, RowProblem, Turn
from tiletune.data.files.image_file import format_of
from tiletune.data.files.pages import with_page
from tiletune.data.formats.cells import as_items, as_json, is_empty
from tiletune.data.formats.columns import FURTHER_IMAGE, USUAL_NAMES, plain_name
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.data.formats.unanswered import NO_ANSWER

Record = dict[str, Any]

PREDICTIONS = "predictions.jsonl"
_IMAGES = "images"
_QUESTION_COLUMNS = {
    name
    for purpose in ("messages", "question", "input", "history")
    for name in USUAL_NAMES[purpose]
}
_LONGEST_NAME = 300  # an image's cell that is longer holds its content


def record_of(row: Conversation, cells: Any) -> Record:
    """With `images` and a `prediction`, it reads back as the same question."""
    record = _plain_columns(cells, row.read)
    turns = list(row.prompt().turns)
    system = turns.pop(0) if len(turns) == 2 and turns[0].role == "system" else None
    question: Any
    if len(turns) == 1 and _shows_images_first(turns[0]):
        question = turns[0].text
        if system and system.text not in (record.get(name) for name in USUAL_NAMES["system"]):
            record["system"] = system.text
    else:
        question = list(map(_message, row.prompt().turns))
    asked_by = [name for name in row.read if plain_name(name) in _QUESTION_COLUMNS]
    is_chat = any(plain_name(name) in USUAL_NAMES["messages"] for name in asked_by)
    if is_chat and row.answers[0] != NO_ANSWER:
        record["answer"] = row.answers[0]
    for name in row.read:
        repeats = plain_name(name) in USUAL_NAMES["question"] and record.get(name) == question
        if (name in asked_by and not repeats) or FURTHER_IMAGE.fullmatch(plain_name(name)):
            record.pop(name, None)  # or it would be read beside what stands for it
    if is_chat and "messages" in row.read and "messages" not in cells:
        record.pop("contents", None)  # Gemini's name for them
    record.pop("images", None)
    return record | {"question": question}


def with_results(
    row: Conversation, cells: Any, results: Mapping[str, Any], reserved: Container[str] = ()
) -> Record:
    """A line of predictions. A column whose name it needs, or reserves, stays as row.NAME."""
    record, own = record_of(row, cells), _plain_columns(cells, row.read)
    images = as_items(own.get("images"))
    if any(isinstance(image, ImageRef) or len(str(image)) > _LONGEST_NAME for image in images):
        del own["images"]  # it holds the images themselves, and not their names
    line = {name: cell for name, cell in record.items() if name not in reserved} | dict(results)
    for name, cell in own.items():
        is_replaced = name in reserved or as_json(line.get(name, cell)) != as_json(cell)
        if is_replaced and not is_empty(cell):
            while name in own or name in results:
                name = f"row.{name}"
            line[name] = cell
    return line


def as_line(record: Record) -> bytes:
    """Half a character, as in a file name that is not UTF-8, becomes JSON's escape for it."""
    return as_json(record).encode(errors="backslashreplace") + b"\n"


def image_path(image: ImageRef, output: Path) -> str:
    """Where it lies. One that has no file of its own gets one in `output`."""
    return with_page(_file_path(image.source, output), image.page)


def _file_path(source: str | bytes | Excerpt, output: Path) -> str:
    if isinstance(source, str):
        return os.path.abspath(source)
    if isinstance(source, Excerpt) and source.size == os.path.getsize(source.path):
        return os.path.abspath(source.path)
    content = source.read() if isinstance(source, Excerpt) else source
    kind = format_of(content) or ""
    path = output.absolute() / _IMAGES / f"{xxhash.xxh3_128_hexdigest(content)}.{kind.lower()}"
    if not path.exists() or path.stat().st_size != len(content):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return str(path)


def _plain_columns(cells: Any, read: tuple[str, ...]) -> Record:
    """Those that JSON can hold. Of an embedded image, that is its name."""
    columns = {}
    for name, cell in cells.items() if isinstance(cells, dict) else ():
        if isinstance(cell, dict) and "bytes" in cell:
            if not (cell := cell.get("path")):
                continue
        elif name in read and looks_like_image(cell) and len(str(cell)) > _LONGEST_NAME:
            continue
        with suppress(RowProblem):
            as_json(cell)
            columns[name] = cell
    return columns


def _shows_images_first(turn: Turn) -> bool:
    *before, last = turn.parts or ("",)
    is_text = turn.role == "user" and isinstance(last, str) and last.strip()
    return bool(is_text) and not any(isinstance(part, str) for part in before)


def _message(turn: Turn) -> dict[str, Any]:
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in turn.parts
    ]
    return {"role": turn.role, "content": content, **json.loads(turn.tool_use or "{}")}
