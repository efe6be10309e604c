"""Reads rows as release 002c9a1 did, and as 0.1.0 did before it, to resume their runs.

These readers also refuse what those releases refused, since a run may have skipped such rows.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Container
from contextlib import suppress
from typing import Any

from tiletune.config.schema import DataConfig
from tiletune.data.conversation import ImageRef, RowProblem, Turn
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.formats.cells import as_items, as_text, unpacked
from tiletune.data.formats.columns import Roles, Row, plain_name
from tiletune.data.formats.ignored_columns import IMAGE_REFERENCE, RECORDING_ID
from tiletune.data.formats.image_finder import holds_no_image, looks_like_image
from tiletune.data.formats.image_placement import at_parts, fill, split
from tiletune.data.formats.messages import MessageReader
from tiletune.data.formats.preference import PairReader
from tiletune.data.formats.reader import RowReader, Settings
from tiletune.data.formats.unanswered import UnansweredReader
from tiletune.data.processor import Processor
from tiletune.errors import UserError

_VIDEO_FILE = re.compile(r"[^\n]{1,300}\.(mp4|mkv|mov|avi|webm)", re.IGNORECASE)
_AUDIO_FILE = re.compile(r"[^\n]{1,300}\.(wav|flac|mp3|ogg|m4a)", re.IGNORECASE)
_NEWER_FILE = re.compile(r"(\.(pdf|jfif|jpe|p[gb]m)|#page=\d+)\s*($|\?)", re.IGNORECASE)
_IMAGE_NAME = re.compile(r"data:image/|[^\n]{1,300}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)\s*$", re.I)
_PAIR_FIELDS = ("user", "human", "assistant", "question", "answer")
_MESSAGE_FIELDS = ("images", "weight", "loss", "tool_calls", "function_call")


class _Messages(MessageReader):
    """Without the spellings of the providers' tuning services."""

    @staticmethod
    def standard_part(part: Any) -> Any:
        return part

    def system(self, cell: Any, ignored: list[str]) -> str:
        return as_text(cell, "the system prompt")

    def read_message(self, message: dict[str, Any], ignored: list[str]) -> list[Turn]:
        read = (*self.content_fields, *_PAIR_FIELDS, "image", "images")
        unread = (name for name in message if str(name).lower() not in read)
        documents = {name for name in unread if _NEWER_FILE.search(_path(message[name]))}
        return super().read_message(
            {k: v for k, v in message.items() if k not in documents}, ignored
        )


class _Reader(RowReader):
    """It takes all text as written, any `text` for a caption, and each choice row by itself."""

    remark = "read as the run's release did, so that the run goes on with the same samples"
    message_reader = _Messages

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._paths = []
        self._messages.content_fields = self._messages.content_fields[:-1]  # Gemini's parts

    @staticmethod
    def standard_row(row: dict[str, Any], stated: Container[str]) -> dict[str, Any]:
        return row

    @staticmethod
    def from_text(row: Row, name: str) -> Any:
        return unpacked(row.cells[name]) if plain_name(name) == "captions" else row.cells[name]

    @staticmethod
    def check_caption(row: Row, name: str) -> None:
        pass

    @staticmethod
    def check_files(name: str, row: Row, shown: list[ImageRef]) -> None:
        cell, is_stated = row.cells[name], "image" in row.stated and row.roles["image"]
        items = [item for item in as_items(cell) if not holds_no_image(item)]
        is_bad: Any = _AUDIO_FILE.fullmatch(_path(cell))
        if not shown and not row.is_text_alone:
            first = next(iter(items), None)
            is_bad = is_bad or RECORDING_ID.fullmatch(plain_name(name))
            is_bad = is_bad or any(p.fullmatch(_path(first)) for p in (_VIDEO_FILE, _AUDIO_FILE))
            if not (first is None or isinstance(first, bool) or is_stated):
                values = [first, *(first.values() if isinstance(first, dict) else ())]
                is_bad = is_bad or IMAGE_REFERENCE.fullmatch(plain_name(name))
                is_bad = is_bad or any(map(_looked_like_image, values))
        elif shown and not is_stated:
            others = filter(None, map(row.finder.find_local, filter(_looked_like_image, items)))
            is_bad = is_bad or any(all(_differ(i, other) for i in shown) for other in others)
        if is_bad:
            raise RowProblem(f"column {name!r} names a file that is not shown")

    @staticmethod
    def check_imageless(row: Row) -> None:
        if not (row.roles["image"] or row.roles["more_images"]):
            RowReader.check_imageless(row)

    def assign_roles(self, names: tuple[str, ...]) -> Roles:
        roles = super().assign_roles(names)
        ids = tuple(name for name in roles["image_id"] if plain_name(name) != "pdf")
        return roles | {"classes": (), "beside_caption": (), "image_id": ids}

    def answer_forms(self, cells: Any) -> Counter[str]:
        return Counter(list=super().answer_forms(cells)["list"])


class _PairReader(_Reader, PairReader):
    pass


class OldUnansweredReader(_Reader, UnansweredReader):
    remark = ""


def _looked_like_image(cell: Any) -> bool:
    return looks_like_image(cell) and not _NEWER_FILE.search(_path(cell))


def _path(cell: Any) -> str:
    return str(cell.get("path") if isinstance(cell, dict) else cell)


def _differ(image: ImageRef, other: ImageRef) -> bool:
    if isinstance(image.source, str) and isinstance(other.source, str):
        return os.path.basename(image.source) != os.path.basename(other.source)
    return type(image.source) is type(other.source) and image.identity != other.identity


class _FirstMessages(_Messages):
    def turn(self, role: str, content: Any, ignored: list[str], trained: bool = True) -> Turn:
        if isinstance(content, list | dict):  # always content parts, never a JSON answer
            trained = trained and role == "assistant"
            return Turn(role, tuple(self.read_parts(content, ignored, trained)), trained)
        return super().turn(role, content, ignored, trained)

    def read_message(self, message: dict[str, Any], ignored: list[str]) -> list[Turn]:
        fields = {str(k).strip().lower(): v for k, v in message.items() if v is not None}
        with_role = (*self.role_fields, *self.content_fields, *_MESSAGE_FIELDS)
        known = with_role if fields.keys() & self.role_fields else _PAIR_FIELDS
        turns = super().read_message(
            {name: fields[name] for name in known if name in fields}, ignored
        )
        if any(turn.tool_use for turn in turns):
            raise RowProblem("a message uses a tool")
        return turns

    def read_part(self, part: dict[str, Any], ignored: list[str], trained: bool) -> str | ImageRef:
        if part.get("type") == "text":
            part = {
                name: part[name] for name in ("type", "text", "content", "value") if name in part
            }
        elif "type" in part and "image" in str(part["type"]):
            part = {name: value for name, value in part.items() if name != "value"}
        return super().read_part(part, ignored, trained)


class FirstReleaseReader(_Reader):
    """It ignores the fields that release 0.1.0 did not know."""

    remark = "read as release 0.1.0 did, so that the run goes on with the same samples"
    message_reader = _FirstMessages
    placeholders = re.compile("(?!)")  # none is refused

    @staticmethod
    def place(turns: list[Turn], images: list[ImageRef], *_: Any, **__: Any) -> list[Turn]:
        """At image parts, or else at <image>. Every other tag stays text."""
        has_parts = any(not isinstance(part, str) for turn in turns for part in turn.parts)
        return at_parts(turns, images) if has_parts else fill(split(turns), images)

    def assign_roles(self, names: tuple[str, ...]) -> Roles:
        unknown = ("image_id", "options", "option", "tools", "cautions")
        return super().assign_roles(names) | dict.fromkeys(unknown, ())

    def answer_forms(self, cells: Any) -> Counter[str]:
        return Counter()

    def check_unread(self, name: str, row: Row, turns: list[Turn], images: list[ImageRef]) -> None:
        if images or row.roles["image"] or row.roles["more_images"] or row.is_text_alone:
            return
        if name in ("video", "videos") or any(map(_is_image, as_items(row.cells[name])[:1])):
            raise RowProblem(f"column {name!r} holds an image or a video")


def _is_image(cell: Any) -> bool:
    cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(_IMAGE_NAME.match(cell)))


def reopen_dataset(
    config: DataConfig,
    processor: Processor | None,
    fingerprints: Collection[object],
    reader: type[RowReader] = RowReader,
) -> Dataset:
    """A version 1 run does not record its reader, so its `fingerprints` choose one."""
    older = (_PairReader,) if reader is PairReader else (_Reader, FirstReleaseReader)
    for kind in (reader, *older) if fingerprints else ():
        with suppress(UserError):
            if (dataset := open_dataset(config, processor, kind)).fingerprint in fingerprints:
                return dataset
    return open_dataset(config, processor, reader)
