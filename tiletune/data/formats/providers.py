"""Rewrites the rows of OpenAI's, Google's, Amazon's and Anthropic's tuning services as TRL's."""

import re
from collections.abc import Container, Iterable
from typing import Any

from tiletune.data.conversation import RowProblem
from tiletune.data.formats.cells import LIST_OR_OBJECT, as_items, unpacked
from tiletune.data.formats.paths import at_path

_SIDES = {"1": "chosen", "0": "rejected", "preferred": "chosen", "non-preferred": "rejected"}
_UNREAD_PARTS = {"toolUse": "tool_use", "toolResult": "tool_use", "reasoningContent": "reasoning"}
_FILE_KINDS = ("image", "video", "audio", "document")
_GEMINI = {"contents": "messages", "systemInstruction": "system", "system_instruction": "system"}
_GEMINI_FILES = ("inlineData", "inline_data", "fileData", "file_data")
_LOCATIONS = ("data", "bytes", "url", "fileUri", "file_uri", "s3Location.uri")


def standard_row(row: dict[str, Any], stated: Container[str]) -> dict[str, Any]:
    """`stated` has the columns that the user names, which keep their names."""
    if "contents" in row and at_path(row["contents"], "0.parts"):  # Gemini
        row = {n if n in stated else _GEMINI.get(n, n): cell for n, cell in row.items() if cell}
        if scored := as_items(row.pop("completions", None)):
            row |= _pair(scored, "score", (at_path(one, "completion") for one in scored))
    elif "non_preferred_output" in row and "non_preferred_output" not in stated:  # OpenAI
        asked = unpacked((row := dict(row)).pop("input", {}), LIST_OR_OBJECT)
        row |= asked if isinstance(asked, dict) else {"prompt": asked}
        row["rejected"] = row.pop("non_preferred_output")
    elif "text" in row and "rejected" in str(row["text"]):  # a pair in one cell, as in RLHF-V
        pair = unpacked(row["text"], ("{}",))
        if isinstance(pair, dict) and {"chosen", "rejected"} <= pair.keys():
            row = {name: cell for name, cell in row.items() if name != "text"} | pair
    elif "messages" in row and isinstance(chat := unpacked(row["messages"]), list) and chat:
        last = chat[-1] if isinstance(chat[-1], dict) else {}
        if labelled := last.get("candidates") and as_items(last["candidates"]):  # Bedrock
            said = ({"role": "assistant", "content": at_path(c, "content")} for c in labelled)
            row = row | {"messages": chat[:-1]} | _pair(labelled, "preferenceLabel", said)
    return row


def _pair(judged: list[Any], verdict: str, answers: Iterable[Any]) -> dict[str, Any]:
    sides = [_SIDES.get(str(at_path(one, verdict)).removesuffix(".0"), "") for one in judged]
    if sorted(sides) != ["chosen", "rejected"]:
        raise RowProblem("a pair needs one preferred answer (score 1) and one that is not (0)")
    return dict(zip(sides, answers, strict=True))


def standard_part(part: Any) -> Any:
    """Anthropic's or Bedrock's. Any other value, such as an answer in JSON, is kept."""
    if not isinstance(part, dict) or ("type" in part and "source" not in part):
        return part
    if part.get("type") in _FILE_KINDS and isinstance(part["source"], dict):
        return _file_part(part["type"], part["source"])
    for name, value in part.items():
        if value and name in _UNREAD_PARTS:
            return {"type": _UNREAD_PARTS[name]}
        if name in _FILE_KINDS and at_path(value, "source"):
            return _file_part(name, at_path(value, "source"))
    return part


def gemini_part(part: Any) -> dict[str, Any]:
    if file := next(filter(None, (at_path(part, name) for name in _GEMINI_FILES)), None):
        return _file_part(str(at_path(file, "mimeType") or at_path(file, "mime_type")), file)
    if (text := at_path(part, "text") if isinstance(part, dict) else part) is None:
        return {"type": "tool_use"}  # a call, code to run, or the result of either
    return {"type": "reasoning" if at_path(part, "thought") else "text", "text": text}


def _file_part(kind: str, source: Any) -> dict[str, Any]:
    found = next(filter(None, (at_path(source, path) for path in _LOCATIONS)), source)
    # A bucket's files are looked for in the dataset's folder, under their keys.
    found = re.sub(r"\A(gs|s3)://[^/]+/", "", found) if isinstance(found, str) else found
    return {"type": kind[:5] if kind[:5] in ("video", "audio") else "image", "image": found}
