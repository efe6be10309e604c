"""A list of messages as turns, in any of the spellings that chat datasets use."""

import re
from collections.abc import Mapping
from typing import Any

from tiletune.data.conversation import ImageRef, RowProblem, Turn
from tiletune.data.formats.cells import Number, as_items, as_json, as_text, is_empty
from tiletune.data.formats.image_finder import ImageFinder, holds_no_image, looks_like_image
from tiletune.data.formats.image_placement import NO_RECORDINGS, SLOT
from tiletune.data.formats.tools import tool_calls, with_more_calls

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_CALL = "call"  # a message whose content is the assistant's call of a tool
_TOOL_ROLES = {
    **dict.fromkeys(
        ("tool", "function", "observation", "tool_response", "function_response"), "tool"
    ),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    "ipython": "ipython",
}
_RESULT_FIELDS: tuple[str, ...] = ("name", "tool_call_id")
_PAIRS = (("user", "assistant"), ("human", "assistant"), ("question", "answer"))
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "base64")
_TEXT_FIELDS = ("text", "content", "value")
_RECORDING = re.compile(r"(input_|output_)?(video|audio)s?(_(url|path|file))?")
_OTHER_PARTS = ("tool_use", "tool_result", "tool_call", "reasoning", "thinking", "refusal", "file")
# OpenAI's, ms-swift's, LLaMA-Factory's and Axolotl's ways to say whether a message is trained on.
_LOSS_FLAGS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_OFF, _ON = re.compile(r"0(\.0*)?|false"), re.compile(r"1(\.0*)?|true")


class MessageReader:
    def __init__(self, images: ImageFinder, tags: Mapping[str, str]) -> None:
        """`tags` are LLaMA-Factory's names for a message's fields and roles."""
        self._images = images
        self.role_fields = (tags.get("role_tag", "role").lower(), "role", "from", "speaker")
        self.content_fields = (
            *(tags.get("content_tag", "content").lower(), "content", "value", "text"),
        )
        self._roles = _ROLES | {
            tags[f"{role}_tag"].lower(): role for role in _ROLES.values() if f"{role}_tag" in tags
        }
        renamed = {"observation_tag": "tool", "function_tag": _CALL}
        self._tool_roles = _TOOL_ROLES | {
            tags[tag].lower(): role for tag, role in renamed.items() if tag in tags
        }

    def turns(self, messages: list[Any], ignored: list[str]) -> list[Turn]:
        """Parse messages. The names of fields that are not used are appended to `ignored`."""
        turns: list[Turn] = []
        for message in messages:
            if isinstance(message, dict):
                # A fast path for the usual two-field message, which matters at a million rows.
                if len(message) != 2:
                    role = content = None
                elif "role" in message:
                    role, content = message["role"], message.get("content")
                else:
                    role, content = message.get("from"), message.get("value")
                role = self._roles.get(role) if type(role) is str else None
                if role is None or not content:
                    _extend(turns, self.read_message(message, ignored))
                elif type(content) is str:
                    turns.append(Turn(role, (content,), role == "assistant"))
                else:
                    turns.append(self.turn(role, content, ignored))
            elif isinstance(message, list | tuple) and len(message) == 2:
                turns.append(self.turn("user", message[0], ignored))
                turns.append(self.turn("assistant", message[1], ignored))
            else:
                raise RowProblem(
                    f"a message should have a role and content, but is {message!r:.60}"
                )
        return turns

    def turn(self, role: str, content: Any, ignored: list[str], trained: bool = True) -> Turn:
        trained = trained and role == "assistant"
        if isinstance(content, str):
            return Turn(role, (content,) if content else (), trained)
        if not isinstance(content, list | dict):
            return self.turn(role, as_text(content, "content"), ignored, trained)
        if role != "user" and role != "system" and is_json_answer(content):
            return Turn(role, (as_json(content),), trained)
        return Turn(role, self.read_parts(content, ignored, trained), trained)

    def read_message(self, message: dict[str, Any], ignored: list[str]) -> list[Turn]:
        fields = _lowercased(message)
        stated = _take(fields, self.role_fields)
        if stated is None:
            question, answer = next((pair for pair in _PAIRS if pair[0] in fields), ("", ""))
            if not question:
                raise RowProblem(f"a message has no role. Its fields are {', '.join(message):.100}")
            turns = [
                self.turn("user", fields.pop(question), ignored),
                self.turn(
                    "assistant",
                    fields.pop(answer, None),
                    ignored,
                    _pop_loss_flag(fields) is not False,
                ),
            ]
            if not is_empty(system := fields.pop("system", None)):  # XTuner's spelling
                turns.insert(0, self.turn("system", system, ignored))
        else:
            turns = [self._role_turn(stated, fields, ignored)]
        if fields:
            at = max(len(turns) - 2, 0)
            listed = as_items(fields.pop("images", None))  # Ollama's spelling
            single = as_items(fields.pop("image", None))
            if not listed and all(isinstance(part, str) for part in turns[at].parts):
                listed = single
            images = [self._images.find(cell) for cell in listed if not holds_no_image(cell)]
            turns[at] = turns[at]._replace(parts=(*images, *turns[at].parts))
            _ignore_fields(fields, ignored)
        return turns

    def _role_turn(self, stated: Any, fields: dict[str, Any], ignored: list[str]) -> Turn:
        name = as_text(stated, "a role").strip().lower()
        role = self._roles.get(name) or self._tool_roles.get(name)
        if role is None:
            raise RowProblem(f"role {stated!r:.40} is unknown. Use system, user, assistant or tool")
        content = _take(fields, self.content_fields)
        calls = fields and tool_calls(
            _take(fields, ("tool_calls",)) or _take(fields, ("function_call",))
        )
        if role == _CALL:
            calls, content = calls or tool_calls(content), None
        if calls:
            if role not in ("assistant", _CALL):
                raise RowProblem(f"a {role} message has tool calls. Only the assistant's can")
            turn = self.turn("assistant", content, ignored, _pop_loss_flag(fields) is not False)
            return turn._replace(role=role, tool_use=as_json({"tool_calls": calls}))
        if content is None:
            raise RowProblem(f"a {name} message has no content")
        if role in ("tool", "ipython"):
            return self._tool_result(role, content, fields, ignored)
        if role == "assistant":
            return self.turn(role, content, ignored, _pop_loss_flag(fields) is not False)
        # OpenAI and ms-swift apply these to answers only, but files carry them on every message.
        fields.pop("weight", None)
        fields.pop("loss", None)
        if fields and _pop_loss_flag(fields):
            raise RowProblem(f"a {role} message is marked to be trained on. Only answers can be")
        return self.turn(role, content, ignored)

    def _tool_result(
        self, role: str, content: Any, fields: dict[str, Any], ignored: list[str]
    ) -> Turn:
        more = {name: fields.pop(name) for name in _RESULT_FIELDS if name in fields}
        if isinstance(content, dict | list) and not (content and is_parts(as_items(content))):
            more["content"], content = content, as_json(content)  # the template formats it
        return self.turn(role, content, ignored)._replace(tool_use=as_json(more))

    def read_parts(
        self, content: Any, ignored: list[str], trained: bool
    ) -> tuple[str | ImageRef, ...]:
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
        return tuple(parts)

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
        text = _take(fields, _TEXT_FIELDS)
        if text is None:
            raise RowProblem(
                f"content {part!r:.60} has no text. If it is the text, write it as a string"
            )
        if _pop_loss_flag(fields) not in (None, trained):
            raise RowProblem("a part of a message has a weight of its own. Weight whole answers")
        _ignore_fields(fields, ignored)
        return as_text(text, "a part's text")


def _extend(turns: list[Turn], more: list[Turn]) -> None:
    for turn in more:
        if turn.role != _CALL:
            turns.append(turn)
        elif turns and turns[-1].role == "assistant" and turns[-1].supervised == turn.supervised:
            both = with_more_calls(turns[-1].tool_use, turn.tool_use)
            turns[-1] = turns[-1]._replace(tool_use=both)
        else:
            turns.append(turn._replace(role="assistant"))


def is_chat(cell: Any) -> bool:
    """Whether it is a list of messages, and not of records that happen to have such a field."""
    if not (isinstance(cell, list) and cell and isinstance(cell[0], dict)):
        return False
    fields = {str(field).lower() for field in cell[0]}
    return bool(fields & {"role", "from"} and fields & {*_TEXT_FIELDS, "tool_calls"})


def is_parts(cell: list[Any]) -> bool:
    return all(
        isinstance(item, dict) and _kind(item) in _TEXT_TYPES + _IMAGE_TYPES for item in cell
    )


def _kind(part: dict[Any, Any]) -> str:
    return str(_lowercased(part).get("type")).strip().lower()


def is_json_answer(content: list[Any] | dict[Any, Any]) -> bool:
    """Whether an answer is an object or list to be written as JSON, rather than content parts."""
    items = content if isinstance(content, list) else [content]
    if any(isinstance(item, dict) for item in items):
        return not all(_is_part(item) for item in items)
    has_numbers = len(items) > 1 and any(isinstance(item, Number | int | float) for item in items)
    return has_numbers or any(isinstance(item, list) for item in items)


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return not isinstance(item, list)
    if item.get("type") == "text" and isinstance(item.get("text"), str):
        return "bbox" not in item
    fields = _lowercased(item)
    kind = _kind(item)
    if kind in _TEXT_TYPES:
        return bool(fields.keys() & _TEXT_FIELDS)
    if kind in _IMAGE_TYPES + _OTHER_PARTS or _RECORDING.fullmatch(kind):
        return "bbox" not in fields
    if len(fields) != 1:
        return False
    ((name, value),) = fields.items()  # Qwen's parts have no type
    if name in _TEXT_FIELDS:
        return not isinstance(value, list | dict)
    return name in ("image", "image_url") or _RECORDING.fullmatch(name) is not None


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
        ignored.append(f"a message's {name}")


def _lowercased(fields: dict[Any, Any]) -> dict[str, Any]:
    """Without the null fields that Parquet adds for keys which only other rows use."""
    return {str(key).strip().lower(): value for key, value in fields.items() if value is not None}


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def _pop_loss_flag(fields: dict[str, Any]) -> bool | None:
    """Pop a message's loss flags, and return whether to train on it. None if it has no flag."""
    wanted = None
    for name in _LOSS_FLAGS if fields else ():
        value = as_text(fields.pop(name, None), f"a message's {name}").strip().lower()
        if value and not _OFF.fullmatch(value) and not _ON.fullmatch(value):
            raise RowProblem(f"a message has {name} {value:.20}. Use 0 or 1")
        if value:
            wanted = wanted is not False and _ON.fullmatch(value) is not None
    return wanted
