"""Reads rows as release 0.1.0 did, ignoring fields it did not know, to resume its runs."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tiletune.config.schema import DataConfig
from tiletune.data.conversation import ImageRef, RowProblem, Turn
from tiletune.data.dataset import Dataset, open_dataset
from tiletune.data.formats.cells import as_items, is_empty
from tiletune.data.formats.columns import ColumnRoles
from tiletune.data.formats.image_placement import place_at_plain_tags
from tiletune.data.formats.messages import MessageReader
from tiletune.data.formats.reader import RowReader
from tiletune.data.processor import Processor
from tiletune.errors import UserError

_IMAGE_NAME = re.compile(r"data:image/|[^\n]{1,300}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)\s*$", re.I)
_PAIR_FIELDS = ("user", "human", "assistant", "question", "answer")
_MESSAGE_FIELDS = ("images", "weight", "loss", "tool_calls", "function_call")


class _Messages(MessageReader):
    def turn(self, role: str, content: Any, ignored: list[str], trained: bool = True) -> Turn:
        if isinstance(content, list | dict):  # always content parts, never a JSON answer
            trained = trained and role == "assistant"
            return Turn(role, self.read_parts(content, ignored, trained), trained)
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


class FirstReleaseReader(RowReader):
    """It also refuses what that release refused, since a run may have skipped those rows."""

    remark = "read as release 0.1.0 did, so that the run goes on with the same samples"
    message_reader = _Messages
    place = staticmethod(place_at_plain_tags)
    refuses_placeholders = False
    detects_list_answers = False

    def assign_roles(self, names: tuple[str, ...]) -> ColumnRoles:
        roles = super().assign_roles(names)
        return replace(roles, image_id=(), options=(), single_options=(), tools=(), cautions=())

    def check_unread(
        self, cells: dict[str, Any], unread: list[str], roles: ColumnRoles, turns: list[Turn]
    ) -> None:
        shown = any(not isinstance(part, str) for turn in turns for part in turn.parts)
        if shown or roles.image or roles.further_images or roles.text_alone:
            return
        for name in unread:
            is_video = name in ("video", "videos") and not is_empty(cells[name])
            if is_video or any(map(_is_image, as_items(cells[name])[:1])):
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
    """A version 1 run does not record its reader, so its `fingerprints` choose between two."""
    for kind in (reader, FirstReleaseReader) if fingerprints and reader is RowReader else ():
        with suppress(UserError):
            if (dataset := open_dataset(config, processor, kind)).fingerprint in fingerprints:
                return dataset
    return open_dataset(config, processor, reader)
