"""A list of messages as turns, in any of the spellings that chat datasets use."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tiletune.data.conversation import ImageRef, RowProblem, Turn, message_column
from tiletune.data.formats.cells import Number, as_items, as_json, as_text, is_empty, unpacked
from tiletune.data.formats.image_finder import ImageFinder, holds_no_image, looks_like_image
from tiletune.data.formats.image_placement import NO_RECORDINGS, SLOT
from tiletune.data.formats.paths import at_path
from tiletune.data.formats.providers import gemini_part, standard_part
from tiletune.data.formats.tools import tool_calls

_CALL = "call"  # a message whose content is the assistant's call of a tool
_ROLES = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai"),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "tool_response", "function_response"),
    "ipython": ("ipython",),
    _CALL: ("function_call", "tool_call"),
}
_SPEAKERS = ("user", "assistant", "system")
_ROLE_TAGS = {"observation_tag": "tool", "function_tag": _CALL} | {f"{r}_tag": r for r in _SPEAKERS}
_RESULT_FIELDS = ("name", "tool_call_id")
_PAIRS = {"user": "assistant", "human": "assistant", "question": "answer"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "base64")
_TEXT_FIELDS = ("text", "content", "value")
_CONTENT_FIELDS: tuple[str, ...] = ("content", "value", "text", "parts")
_RECORDING = re.compile(r"(input_|output_)?(video|audio)s?(_(url|path|file))?")
_OTHER_PARTS = ("tool_use", "tool_result", "tool_call", "reasoning", "thinking", "refusal", "file")
# OpenAI's, ms-swift's, LLaMA-Factory's and Axolotl's ways to say whether a message is trained on.
_LOSS_FLAGS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")


class MessageReader:
    standard_part = staticmethod(standard_part)

    def __init__(self, images: ImageFinder, tags: Mapping[str, str]) -> None:
        """`tags` are LLaMA-Factory's names for a message's fields and roles."""
        self._images = images
        self.role_fields = (tags.get("role_tag", "role").lower(), "role", "from", "speaker")
        self.content_fields = (tags.get("content_tag", "content").lower(), *_CONTENT_FIELDS)
        self._roles = {name: role for role, names in _ROLES.items() for name in names}
        self._roles |= {tags[tag].lower(): role for tag, role in _ROLE_TAGS.items() if tag in tags}

    def turns(self, messages: list[Any], ignored: list[str]) -> list[Turn]:
        """Parse messages. The names of fields that are not used are appended to `ignored`."""
        turns: list[Turn] = []
        for message in messages:
            if not isinstance(message, dict):
                if not isinstance(message, list | tuple) or len(message) != 2:
                    raise RowProblem(f"a message needs a role and content, but is {message!r:.60}")
                turns += map(self.turn, ("user", "assistant"), message, (ignored, ignored))
                continue
            # A fast path for the usual two-field message, which matters at a million rows.
            role = self._roles.get(str(message.get("role") or message.get("from")), "")
            content = message.get("content") or message.get("value")
            if content and role in _SPEAKERS and len(message) == 2:
                turns.append(self.turn(role, content, ignored))
            else:
                _extend(turns, self.read_message(message, ignored))
        return turns

    def turn(self, role: str, content: Any, ignored: list[str], trained: bool = True) -> Turn:
        trained = trained and role == "assistant"
        if isinstance(content, str):
            return Turn(role, (content,) if content else (), trained)
        if isinstance(content, list):
            content = [*map(self.standard_part, content)]
        elif not isinstance(content, dict):
            return self.turn(role, as_text(content, "content"), ignored, trained)
        if role != "user" and role != "system" and is_json_answer(content):
            return Turn(role, (as_json(content),), trained)
        return Turn(role, tuple(self.read_parts(content, ignored, trained)), trained)

    def system(self, cell: Any, ignored: list[str]) -> str:
        """A system prompt, as text or as parts."""
        parts = at_path(cell, "parts") or unpacked(cell)
        if isinstance(parts, list) and parts and None not in (at_path(p, "text") for p in parts):
            return self.turn("system", parts, ignored).text
        return as_text(cell, "the system prompt")

    def read_message(self, message: dict[str, Any], ignored: list[str]) -> list[Turn]:
        fields = _lowercased(message)
        if (stated := _take(fields, self.role_fields)) is not None:
            turns = [self._role_turn(as_text(stated, "a role").strip().lower(), fields, ignored)]
        elif question := next((name for name in _PAIRS if name in fields), None):
            answer, trained = fields.pop(_PAIRS[question], None), _pop_loss_flag(fields)
            turns = [self.turn("user", fields.pop(question), ignored)]
            turns.append(self.turn("assistant", answer, ignored, trained is not False))
            if not is_empty(system := fields.pop("system", None)):  # XTuner's spelling
                turns.insert(0, self.turn("system", system, ignored))
        else:
            raise RowProblem(f"a message has no role. Its fields are {', '.join(message):.100}")
        at = max(len(turns) - 2, 0)
        listed, single = (as_items(fields.pop(n, None)) for n in ("images", "image"))  # Ollama's
        if not listed and all(isinstance(part, str) for part in turns[at].parts):
            listed = single
        images = [self._images.find(cell) for cell in listed if not holds_no_image(cell)]
        turns[at] = turns[at]._replace(parts=(*images, *turns[at].parts))
        _ignore_fields(fields, ignored)
        return turns

    def _role_turn(self, name: str, fields: dict[str, Any], ignored: list[str]) -> Turn:
        if (role := self._roles.get(name)) is None:
            raise RowProblem(f"role {name!r:.40} is unknown. Use system, user, assistant or tool")
        if isinstance(fields.get("parts"), list):
            fields["parts"] = [*map(gemini_part, fields["parts"])]
        content = _take(fields, self.content_fields)
        calls = tool_calls(fields.pop("tool_calls", None) or fields.pop("function_call", None))
        if role == _CALL:
            calls, content = calls or tool_calls(content), None
        if content is None and not calls:
            raise RowProblem(f"a {name} message has no content")
        if role in ("assistant", _CALL):
            turn = self.turn("assistant", content, ignored, _pop_loss_flag(fields) is not False)
            tool_use = as_json({"tool_calls": calls}) if calls else ""
            return turn._replace(role=role, tool_use=tool_use)
        if calls:
            raise RowProblem(f"a {role} message has tool calls. Only the assistant's can")
        if role not in _SPEAKERS:  # a tool's result
            more: dict[str, Any] = {n: fields.pop(n) for n in _RESULT_FIELDS if n in fields}
            if isinstance(content, dict | list) and not (content and is_parts(as_items(content))):
                more["content"], content = content, as_json(content)  # the template formats it
            return self.turn(role, content, ignored)._replace(tool_use=as_json(more))
        # OpenAI and ms-swift apply these to answers only, but files carry them on every message.
        fields.pop("weight", None)
        fields.pop("loss", None)
        if _pop_loss_flag(fields):
            raise RowProblem(f"a {role} message is marked to be trained on. Only answers can be")
        return self.turn(role, content, ignored)

    def read_parts(self, content: Any, ignored: list[str], trained: bool) -> list[str | ImageRef]:
        items = content if isinstance(content, list) else [content]
        parts: list[str | ImageRef] = []
        for item in items:
            if isinstance(item, dict):
                part = self.read_part(item, ignored, trained)
            elif len(items) == 1 or any(isinstance(other, dict) for other in items[:2]):
                part = as_text(item, "a part")
            else:
                raise RowProblem(f"content is the list {content!r:.60}. Write it as a string")
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(part)
        return parts

    def read_part(self, part: dict[str, Any], ignored: list[str], trained: bool) -> str | ImageRef:
        kind = part.get("type")
        if kind == "text" and isinstance(text := part.get("text"), str):
            if len(part) == 2 or len(part) == 2 + [*part.values()].count(None):
                return text
        elif kind == "image" and len(part) == 1:
            return SLOT
        fields = _lowercased(part)
        if "type" not in fields and len(fields) != 1:
            raise RowProblem(f"content is the object {part!r:.60}. Write it as a string")
        implied = "image" if fields.keys() & _IMAGE_FIELDS else "text"
        implied = next(filter(_RECORDING.fullmatch, fields), implied)
        kind = str(fields.pop("type", None) or implied).strip().lower()
        if kind in _IMAGE_TYPES:
            image = _take(fields, _IMAGE_FIELDS)
            if image is None and fields.get("value") != "<image>":
                image = fields.pop("value", None)
            return SLOT if holds_no_image(image) else self._images.find(image)
        if kind not in _TEXT_TYPES:
            remedy = "Use tool_calls and tool messages" if "tool" in kind else NO_RECORDINGS
            raise RowProblem(f"a part has type {kind!r:.40}. {remedy}")
        if (text := _take(fields, _TEXT_FIELDS)) is None:
            raise RowProblem(f"content {part!r:.60} has no text. Write it as a string")
        if _pop_loss_flag(fields) not in (None, trained):
            raise RowProblem("a part of a message has a weight of its own. Weight whole answers")
        _ignore_fields(fields, ignored)
        return as_text(text, "a part's text")


def _extend(turns: list[Turn], more: list[Turn]) -> None:
    """ms-swift gives each call of one turn a message of its own."""
    for turn in more:
        last = turns[-1] if turn.role == _CALL and turns else None
        if last and last.role == "assistant" and last.supervised == turn.supervised:
            uses = (json.loads(one.tool_use) for one in (last, turn) if one.tool_use)
            calls = [call for use in uses for call in use["tool_calls"]]
            turns[-1] = last._replace(tool_use=as_json({"tool_calls": calls}))
        else:
            turns.append(turn._replace(role="assistant") if turn.role == _CALL else turn)


def is_chat(cell: Any) -> bool:
    """Whether it is a list of messages, and not of records that happen to have such a field."""
    first = cell[0] if isinstance(cell, list) and cell else None
    fields = {str(field).lower() for field in first} if isinstance(first, dict) else set()
    return bool(fields & {"role", "from"} and fields & {*_CONTENT_FIELDS, "tool_calls"})


def is_parts(cell: list[Any]) -> bool:
    return all(isinstance(i, dict) and _kind(i) in _TEXT_TYPES + _IMAGE_TYPES for i in cell)


def _kind(part: dict[Any, Any]) -> str:
    return str(_lowercased(part).get("type")).strip().lower()


def is_json_answer(content: list[Any] | dict[Any, Any]) -> bool:
    """Whether an answer is an object or list to be written as JSON, rather than content parts."""
    items = content if isinstance(content, list) else [content]
    if not all(map(_is_part, items)):
        return True
    is_flat = len(items) > 1 and not any(isinstance(item, dict) for item in items)
    return is_flat and any(isinstance(item, Number | int | float) for item in items)


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return not isinstance(item, list)
    if item.get("type") == "text" and isinstance(item.get("text"), str):
        return "bbox" not in item
    fields, kind = _lowercased(item), _kind(item)
    if kind in _TEXT_TYPES:
        return bool(fields.keys() & _TEXT_FIELDS)
    if kind in _IMAGE_TYPES + _OTHER_PARTS or _RECORDING.fullmatch(kind):
        return "bbox" not in fields
    name = next(iter(fields)) if len(fields) == 1 else ""  # Qwen's parts have no type
    is_text = name in _TEXT_FIELDS and not isinstance(fields[name], list | dict)
    return is_text or name in ("image", "image_url") or bool(_RECORDING.fullmatch(name))


def _ignore_fields(fields: dict[str, Any], ignored: list[str]) -> None:
    for name, value in fields.items():
        if holds_no_image(value):
            continue
        if _RECORDING.fullmatch(name):
            raise RowProblem(f"a message has the field {name!r}. {NO_RECORDINGS}")
        if any(map(looks_like_image, as_items(value))) and name != "source":
            raise RowProblem(f"a message's field {name!r} holds an image. Make it an image part")
        if name in ("label", "kto_tag") and str(value).lower() in ("false", "bad"):
            raise RowProblem(f'a message\'s {name!r} marks it as bad. Give it "weight": 0')
        ignored.append(message_column(name))


def _lowercased(fields: dict[Any, Any]) -> dict[str, Any]:
    """Without the null fields that Parquet adds for keys which only other rows use."""
    return {str(key).strip().lower(): value for key, value in fields.items() if value is not None}


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _pop_loss_flag(fields: dict[str, Any]) -> bool | None:
    """Pop a message's loss flags, and return whether to train on it. None if it has no flag."""
    flags = []
    for name in filter(fields.__contains__, _LOSS_FLAGS):
        flag = as_text(fields.pop(name), f"a message's {name}").strip().lower()
        if not re.fullmatch(r"[01](\.0*)?|true|false|", flag):
            raise RowProblem(f"a message has {name} {flag:.20}. Use 0 or 1")
        flags += [flag[0] in "1t"] if flag else []
    return all(flags) if flags else None
