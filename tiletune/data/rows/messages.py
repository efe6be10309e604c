"""A list of messages as turns, in any of the spellings that chat datasets use."""

import re
from collections.abc import Mapping
from typing import Any

from tiletune.data.rows.cells import as_text, is_empty
from tiletune.data.rows.conversation import MAX_IMAGES, ImageRef, RowProblem, Turn
from tiletune.data.rows.image_finder import ImageFinder

# Stands in a turn until `place_images` puts one of the row's images there.
SLOT = ImageRef("", "")

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_PAIRS = (("user", "assistant"), ("human", "assistant"), ("question", "answer"))
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "base64")
# LLaVA sets its tags off with newlines, which belong to the tags and not to the question.
_TAG = re.compile(r"<image>(?:\r?\n)?")
_BEFORE_FINAL_TAGS = re.compile(r"\r?\n(?=(?:<image>\s*)+\Z)")


class MessageReader:
    def __init__(self, images: ImageFinder, tags: Mapping[str, str]) -> None:
        """`tags` are LLaMA-Factory's names for a message's fields and roles."""
        self._images = images
        self._role_fields = (tags.get("role_tag", "role").lower(), "role", "from", "speaker")
        self._content_fields = (
            *(tags.get("content_tag", "content").lower(), "content", "value", "text"),
        )
        self._roles = _ROLES | {
            tags[f"{role}_tag"].lower(): role for role in _ROLES.values() if f"{role}_tag" in tags
        }

    def turns(self, messages: list[Any]) -> list[Turn]:
        turns: list[Turn] = []
        for message in messages:
            if isinstance(message, dict):
                turns += self._message(message)
            elif isinstance(message, list | tuple) and len(message) == 2:
                turns += self._exchange(*message)
            else:
                raise RowProblem(
                    f"a message should have a role and content, but is {message!r:.60}"
                )
        return turns

    def turn(self, role: str, content: Any) -> Turn:
        return Turn(role, self._parts(content), role == "assistant")

    def _exchange(self, question: Any, answer: Any) -> list[Turn]:
        return [self.turn("user", question), self.turn("assistant", answer)]

    def _message(self, message: dict[str, Any]) -> list[Turn]:
        role = message.get("role")
        # The usual case, which a million rows make worth a short cut.
        if role in ("user", "assistant") and len(message) == 2 and message.get("content"):
            return [self.turn(role, message["content"])]
        fields = _lowercased(message)
        stated = _first(fields, self._role_fields)
        if stated is None:
            for question, answer in _PAIRS:
                if question in fields:
                    return self._exchange(fields[question], fields.get(answer))
            raise RowProblem(f"a message has no role. Its fields are {', '.join(message):.100}")
        role = self._roles.get(as_text(stated, "a role").strip().lower())
        if role is None:
            raise RowProblem(f"role {stated!r:.40} is unknown. Use system, user or assistant")
        if fields.get("tool_calls") or fields.get("function_call"):
            raise RowProblem("a message has tool calls. Write them as the assistant's text")
        content = _first(fields, self._content_fields)
        if content is None:
            raise RowProblem(f"a {role} message has no content")
        parts = self._parts(content)
        if fields.get("images"):  # Ollama's spelling
            parts = (*map(self._images.find, fields["images"]), *parts)
        return [Turn(role, parts, role == "assistant" and _is_trained(fields))]

    def _parts(self, content: Any) -> tuple[str | ImageRef, ...]:
        if isinstance(content, str):
            return (content,) if content else ()
        if not isinstance(content, list | dict):
            return self._parts(as_text(content, "content"))
        items = content if isinstance(content, list) else [content]
        parts: list[str | ImageRef] = []
        for item in items:
            if isinstance(item, dict):
                part = self._part(item)
            elif len(items) == 1 or any(isinstance(other, dict) for other in items[:2]):
                part = as_text(item, "a part")
            else:
                raise RowProblem(f"content is the list {content!r:.60}. Write it as a string")
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(part)
        return tuple(parts)

    def _part(self, part: dict[str, Any]) -> str | ImageRef:
        kind = part.get("type")
        if kind == "text" and isinstance(text := part.get("text"), str):
            return text
        if kind == "image" and len(part) == 1:
            return SLOT
        fields = _lowercased(part)
        if "type" not in fields and len(fields) != 1:
            raise RowProblem(f"content is the object {part!r:.60}. Write it as a string")
        image = _first(fields, _IMAGE_FIELDS)
        kind = str(fields.get("type") or ("text" if image is None else "image")).strip().lower()
        if kind in _IMAGE_TYPES:
            return SLOT if holds_no_image(image) else self._images.find(image)
        if kind not in _TEXT_TYPES:
            raise RowProblem(
                f"a part has type {kind!r:.40}. Only text and images can be trained on"
            )
        text = _first(fields, ("text", "content", "value"))
        if text is None:
            raise RowProblem(
                f"content {part!r:.60} has no text. If it is the text, write it as a string"
            )
        return as_text(text, "a part's text")


def _lowercased(fields: dict[Any, Any]) -> dict[str, Any]:
    """Without the null fields that Parquet adds for keys which only other rows use."""
    return {str(key).strip().lower(): value for key, value in fields.items() if value is not None}


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def _is_trained(fields: dict[str, Any]) -> bool:
    """OpenAI turns a message off with "weight": 0, and ms-swift with "loss": false."""
    switch = as_text(_first(fields, ("weight", "loss")), "a weight").strip().lower()
    if switch not in ("", "0", "0.0", "false", "1", "1.0", "true"):
        raise RowProblem(f"a message has weight {switch:.20}. Use 0 or 1")
    return switch not in ("0", "0.0", "false")


def holds_no_image(cell: Any) -> bool:
    return not any(cell.values()) if isinstance(cell, dict) else is_empty(cell)


def place_images(turns: list[Turn], images: list[ImageRef]) -> list[Turn]:
    """Put a row's images at its empty image parts or, if it has no image parts, at its tags."""
    marked = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
    if marked:
        slots = marked.count(SLOT)
        if not slots and len(images) in (0, len(marked)):  # the column repeats the parts' images
            return turns
        if slots < len(images):
            raise RowProblem(
                f"more images ({len(images)}) than placeholders ({slots}). "
                'Add a {"type": "image"} part for each'
            )
    else:
        turns = [_split_at_tags(turn) if turn.role == "user" else turn for turn in turns]
        slots = sum([turn.parts.count(SLOT) for turn in turns])
    if slots > len(images):
        raise RowProblem(f"more placeholders ({slots}) than images ({len(images)})")

    unmarked = len(images) - slots
    waiting = iter(images[unmarked:])
    for index, (role, parts, supervised) in enumerate(turns):
        if SLOT in parts or (unmarked and role == "user"):
            filled = [next(waiting) if part is SLOT else part for part in parts]
            turns[index] = Turn(role, (*images[:unmarked], *filled), supervised)
            unmarked = 0
    if unmarked:
        raise RowProblem("images, but no user turn to show them in")
    return turns


def _split_at_tags(turn: Turn) -> Turn:
    text = turn.text
    if "<image>" not in text:
        return turn
    if text.count("<image>") > MAX_IMAGES:
        raise RowProblem(f"more placeholders than the limit of {MAX_IMAGES} images")
    pieces = _TAG.split(_BEFORE_FINAL_TAGS.sub("", text))
    parts = [part for piece in pieces for part in (SLOT, piece) if part != ""]
    return Turn(turn.role, tuple(parts[1:]))
