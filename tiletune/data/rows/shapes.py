"""A row of any shape as a Conversation."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tiletune.data.rows.cells import as_list, as_text, check_unicode, is_empty, unpacked
from tiletune.data.rows.columns import ColumnRoles, assign_columns, plain_name
from tiletune.data.rows.conversation import (
    MAX_CHARACTERS,
    MAX_IMAGES,
    Conversation,
    ImageRef,
    RowProblem,
    Turn,
)
from tiletune.data.rows.image_finder import ImageFinder
from tiletune.data.rows.messages import MessageReader, holds_no_image, place_images

_IMAGE_NAME = re.compile(
    r"data:image/|[^\n]{1,300}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)\s*$", re.IGNORECASE
)
_TOO_MANY_IMAGES = f"more than the limit of {MAX_IMAGES} images"
_REMEMBERED_HEADERS = 1000


class RowReader:
    def __init__(
        self,
        columns: Mapping[str, str],
        tags: Mapping[str, str],
        images: ImageFinder,
        caption_prompt: str,
    ) -> None:
        self._stated = columns
        self._images = images
        self._key = images.key
        self._messages = MessageReader(images, tags)
        self._caption_prompt = caption_prompt
        self._roles: dict[tuple[str, ...], ColumnRoles] = {}

    def header_problem(self, names: Sequence[str]) -> str | None:
        """Why these cannot be a table's column names, if they cannot."""
        try:
            roles = assign_columns(names, self._stated, self._key)
        except RowProblem as problem:
            return str(problem)
        if len(names) == 1 and not roles.messages:
            return f"{names[0]} is the only column"
        return None

    def conversation(self, row: Any, origin: str) -> Conversation:
        if isinstance(row, list):
            row = {self._stated.get("messages") or "messages": row}
        if not isinstance(row, dict):
            raise RowProblem(f"the row should be an object with named fields, but is {row!r:.60}")
        roles = self._roles_of(tuple(row))
        accepted: tuple[str, ...] = ()
        messages = self._only(row, roles.messages, "messages")
        if messages is not None:
            turns = self._messages.turns(as_list(messages, "the messages"))
        elif roles.answer or roles.answers or roles.caption:
            turns, accepted = self._question_and_answer(row, roles)
        else:
            raise RowProblem("no messages")
        if roles.system and not any(turn.role == "system" for turn in turns):
            system = as_text(self._only(row, roles.system, "system"), "the system prompt")
            turns = [Turn("system", (system,)), *turns] if system else turns
        turns = place_images(turns, self._listed_images(row, roles))
        if not _check_turns(turns):
            self._check_no_image_was_missed(row, roles)
        return Conversation(origin, tuple(turns), accepted)

    def _roles_of(self, names: tuple[str, ...]) -> ColumnRoles:
        roles = self._roles.get(names)
        if roles is None:
            if len(self._roles) > _REMEMBERED_HEADERS:
                self._roles = {}
            roles = self._roles[names] = assign_columns(names, self._stated, self._key)
        return roles

    def _only(self, row: dict[str, Any], names: tuple[str, ...], purpose: str) -> Any:
        """The value of whichever of these columns is filled."""
        chosen = None
        for name in names:
            if is_empty(row[name]):
                continue
            if chosen is not None and row[chosen] != row[name]:
                raise RowProblem(
                    f"both {chosen!r} and {name!r} could be the {purpose}. "
                    f"Choose with {self._key}.columns.{purpose}"
                )
            chosen = name
        return None if chosen is None else row[chosen]

    def _question_and_answer(
        self, row: dict[str, Any], roles: ColumnRoles
    ) -> tuple[list[Turn], tuple[str, ...]]:
        answer, accepted = self._answer(row, roles)
        history = self._only(row, roles.history, "history")
        turns = self._messages.turns([] if history is None else as_list(history, "the history"))
        question = self._question(row, roles)
        if _is_chat(prompt := unpacked(question)):  # TRL trains on the completion alone
            turns += (turn._replace(supervised=False) for turn in self._messages.turns(prompt))
        else:
            turns.append(self._messages.turn("user", question))
        if _is_chat(prompt) and _is_chat(completion := unpacked(answer)):
            answer = completion
        if _is_chat(answer):
            return turns + self._messages.turns(answer), accepted
        return [*turns, self._messages.turn("assistant", answer)], accepted

    def _question(self, row: dict[str, Any], roles: ColumnRoles) -> Any:
        if not roles.question and not roles.input:
            return self._caption_prompt
        question = self._only(row, roles.question, "question")
        addition = self._only(row, roles.input, "question")
        if question is None and addition is None:
            raise RowProblem("the question is empty. To show the image alone, write <image>")
        if question is None or addition is None:
            return addition if question is None else question
        return f"{as_text(question, 'the question')}\n{as_text(addition, 'the input')}"

    def _answer(self, row: dict[str, Any], roles: ColumnRoles) -> tuple[Any, tuple[str, ...]]:
        """The answer to train on, and all accepted ones if the row lists them."""
        answer = self._only(row, roles.answer, "answer")
        accepted = _texts(unpacked(self._only(row, roles.answers, "answer")))
        if not roles.answer and not roles.answers:
            name = next((n for n in roles.caption if not is_empty(row[n])), roles.caption[0])
            answer = unpacked(row[name]) if plain_name(name) == "captions" else row[name]
        if answer and isinstance(answer, list) and not _is_chat(answer) and not _is_parts(answer):
            accepted += _texts(answer)
            # It may as well be one answer that is a list, such as a bounding box.
            if roles.answer and "answer" not in self._stated and len(set(accepted)) > 1:
                raise RowProblem(
                    f"the answer is the list {answer!r:.60}. Write it as a string, or set "
                    f"{self._key}.columns.answer={roles.answer[0]} if each item is a right answer"
                )
        elif answer is not None:
            return answer, tuple(dict.fromkeys((*_texts(answer), *accepted))) if accepted else ()
        votes = Counter(accepted)
        return max(votes, key=votes.__getitem__, default=None), tuple(votes)

    def _listed_images(self, row: dict[str, Any], roles: ColumnRoles) -> list[ImageRef]:
        cells: list[Any] = []
        # Beside an embedded image, a file name or URL only says where it came from.
        for name in roles.image:
            if cells := _image_cells(row[name]):
                break
        for name in roles.further_images:
            cells += _image_cells(row[name])
        if len(cells) > MAX_IMAGES:
            raise RowProblem(_TOO_MANY_IMAGES)
        return [self._images.find(cell) for cell in cells]

    def _check_no_image_was_missed(self, row: dict[str, Any], roles: ColumnRoles) -> None:
        """Training on the text alone because a column has an unusual name would go unnoticed."""
        if roles.image or roles.further_images or self._stated.get("image") == "":
            return
        for name in (*roles.unused, *roles.input):
            cell = next(iter(_image_cells(row[name])), None)
            cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
            if isinstance(cell, bytes) or (isinstance(cell, str) and _IMAGE_NAME.match(cell)):
                raise RowProblem(
                    f"column {name!r} seems to hold an image. Set {self._key}.columns.image={name} "
                    f"to use it, or {self._key}.columns.image='' to train on the text alone"
                )
        if any(not is_empty(row[name]) for name in roles.unused if name in ("video", "videos")):
            raise RowProblem("the row has a video. List its frames as images")
        if not (roles.messages or roles.question or roles.input):
            raise RowProblem(
                f"a caption but no image. Name its column with {self._key}.columns.image"
            )


def _is_chat(cell: Any) -> bool:
    if not (isinstance(cell, list) and cell and isinstance(cell[0], dict)):
        return False
    return any(str(field).lower() in ("role", "from") for field in cell[0])


def _is_parts(cell: list[Any]) -> bool:
    return isinstance(cell[0], dict) and cell[0].get("type") == "text"


def _texts(cell: Any) -> tuple[str, ...]:
    """Accepted answers. VQAv2 wraps each in a record."""
    items = cell if isinstance(cell, list) else [cell]
    items = [
        item.get("answer", item.get("text", item)) if isinstance(item, dict) else item
        for item in items
    ]
    return tuple(as_text(item, "an answer") for item in items if not is_empty(item))


def _image_cells(cell: Any) -> list[Any]:
    cell = unpacked(cell)
    return [
        item for item in (cell if isinstance(cell, list) else [cell]) if not holds_no_image(item)
    ]


def _check_turns(turns: list[Turn]) -> int:
    """Refuse what cannot be trained on. Returns the number of images."""
    images = characters = 0
    asked = answered = False
    for number, (role, parts, supervised) in enumerate(turns, start=1):
        blank = True
        for part in parts:
            if isinstance(part, str):
                characters += len(part)
                blank = blank and part.isspace()
                if not part.isascii():
                    check_unicode(part)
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
        raise RowProblem(_TOO_MANY_IMAGES)
    if characters > MAX_CHARACTERS:
        raise RowProblem(f"{characters:,} characters of text, over the limit of {MAX_CHARACTERS:,}")
    return images
