"""Reads a row of any format as a Conversation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tiletune.data.conversation import (
    MAX_CHARACTERS,
    MAX_IMAGES,
    Conversation,
    ImageRef,
    RowProblem,
    Turn,
)
from tiletune.data.formats import label_studio
from tiletune.data.formats.answers import (
    accepted_texts,
    is_structure,
    with_accepted,
    with_options,
    written_list,
)
from tiletune.data.formats.cells import (
    as_items,
    as_json,
    as_list,
    as_text,
    check_unicode,
    is_empty,
    unpacked,
)
from tiletune.data.formats.columns import ColumnRoles, assign_columns, plain_name
from tiletune.data.formats.ignored_columns import account_for, refuse_other_tasks
from tiletune.data.formats.image_finder import ImageFinder, holds_no_image, looks_like_image
from tiletune.data.formats.image_placement import place_images
from tiletune.data.formats.messages import MessageReader, is_chat, is_json_answer, is_parts
from tiletune.data.formats.tools import tool_definitions

_ONLY_IMAGE_TAGS = re.compile(r"(\s|<\|?image\|?>)*")
_PLACEHOLDERS = re.compile(r"(\s*<(bbox|ref-object)>)+\s*\Z|<\|?image\|?>(\r?\n|\s*\Z)")
_TOO_MANY_IMAGES = f"more than the limit of {MAX_IMAGES} images"
_REMEMBERED_HEADERS = 1000


class Settings(NamedTuple):
    columns: Mapping[str, str]  # the user's column for each purpose
    tags: Mapping[str, str]  # LLaMA-Factory's names for a message's fields and roles
    images: ImageFinder
    prompt: str | None  # for rows that have none of their own
    system: str | None  # for rows that have none of their own
    caption_prompt: str
    ignored: frozenset[str]  # the plain names of columns
    optional: frozenset[str] = frozenset()  # purposes whose stated column a row may lack

    def applicable(self, columns: Mapping[str, str], names: Iterable[str]) -> Mapping[str, str]:
        """The entries of `columns` that apply to a row with these column names."""
        if not self.optional:
            return columns
        present = set(map(plain_name, names))
        return {
            purpose: name
            for purpose, name in columns.items()
            if purpose not in self.optional or plain_name(name) in present
        }


class _Row:
    """A row's cells, and a record of which columns were read."""

    __slots__ = ("cells", "ignored_fields", "key", "read", "roles")

    def __init__(self, cells: dict[str, Any], roles: ColumnRoles, key: str) -> None:
        self.cells, self.roles, self.key = cells, roles, key
        self.read: list[str] = []
        self.ignored_fields: list[str] = []

    def only(self, names: tuple[str, ...], purpose: str) -> Any:
        """The value of whichever of these columns is filled."""
        self.read += names
        if len(names) < 2:
            return None if not names or is_empty(cell := self.cells[names[0]]) else cell
        chosen = None
        for name in names:
            if is_empty(self.cells[name]):
                continue
            if chosen is not None and self.cells[chosen] != self.cells[name]:
                raise RowProblem(
                    f"both {chosen!r} and {name!r} could be the {purpose}. "
                    f"Choose with {self.key}.columns.{purpose}"
                )
            chosen = name
        return None if chosen is None else self.cells[chosen]

    def answer_column(self) -> str | None:
        roles = self.roles
        names = roles.answer if roles.answer or roles.answers else roles.caption
        return next((n for n in names if not is_empty(self.cells[n])), names[0] if names else None)


class RowReader:
    """Reads rows for SFT. Subclasses read preference pairs, prompts, and release 0.1.0's rows."""

    needs_answers = True
    remark = ""  # for the run's summary
    message_reader = MessageReader
    place = staticmethod(place_images)
    refuses_placeholders = True
    detects_list_answers = True

    def __init__(self, settings: Settings) -> None:
        self._stated, self._images = settings.columns, settings.images
        self._key = settings.images.key
        self._messages = self.message_reader(settings.images, settings.tags)
        self._settings = settings
        self._roles: dict[tuple[str, ...], ColumnRoles] = {}
        # In a dataset whose answers are lists, ["cat"] and [] are answers too.
        self.lists_are_answers = False

    def header_problem(self, names: Sequence[str]) -> str | None:
        """Why these cannot be a table's column names, if they cannot."""
        try:
            roles = self._roles_of(tuple(names))
        except RowProblem as problem:
            return str(problem)
        if len(names) == 1 and not roles.messages:
            return f"{names[0]} is the only column"
        return None

    def answers_with_list(self, cells: Any) -> bool:
        if not self.detects_list_answers or not isinstance(cells, dict):
            return False
        try:
            name = _Row(cells, self._roles_of(tuple(cells)), self._key).answer_column()
        except RowProblem:
            return False
        return name is not None and is_structure(cells[name], name, "answer" in self._stated)

    def conversation(self, cells: Any, origin: str) -> Conversation:
        if isinstance(cells, list):
            cells = {self._stated.get("messages") or "messages": cells}
        if not isinstance(cells, dict):
            raise RowProblem(f"the row should be an object with named fields, but is {cells!r:.60}")
        if "annotations" in cells and label_studio.is_task(cells):
            cells = label_studio.flattened(cells)
        names = tuple(cells)
        roles = self._roles_of(names)
        if roles.cautions:
            refuse_other_tasks(cells, roles, self._key)
        row = _Row(cells, roles, self._key)
        turns, accepted = self._turns(row)
        turns = self._with_images(row, turns)
        tools = _tools(row) if roles.tools else ""
        if len(row.read) < len(names):
            unread = [name for name in roles.considered if name not in row.read]
            self.check_unread(cells, unread, roles, turns)
        if not _check_turns(turns, self.refuses_placeholders):
            self._check_text_alone(row)
        return Conversation(
            origin, tuple(turns), accepted, (*names, *row.ignored_fields), tuple(row.read), tools
        )

    def check_unread(
        self, cells: dict[str, Any], unread: list[str], roles: ColumnRoles, turns: list[Turn]
    ) -> None:
        account_for(cells, unread, roles, turns, self._images)

    def assign_roles(self, names: tuple[str, ...]) -> ColumnRoles:
        for key, text in (("prompt", self._settings.prompt), ("system", self._settings.system)):
            for name in names:
                if text and f"{{{name}}}" in text:
                    raise RowProblem(
                        f"{self._key}.{key} has {{{name}}}, which no column fills in. Write each "
                        "row's own text into a column"
                    )
        considered = [name for name in names if plain_name(name) not in self._settings.ignored]
        stated = self._settings.applicable(self._stated, names)
        return assign_columns(considered, stated, self._key, bool(self._settings.prompt))

    def _roles_of(self, names: tuple[str, ...]) -> ColumnRoles:
        if (roles := self._roles.get(names)) is None:
            roles = self.assign_roles(names)
            if len(self._roles) > _REMEMBERED_HEADERS:
                self._roles = {}
            self._roles[names] = roles
        return roles

    def _turns(self, row: _Row) -> tuple[list[Turn], tuple[str, ...]]:
        roles, defaults = row.roles, self._settings
        accepted: tuple[str, ...] = ()
        messages = row.only(roles.messages, "messages")
        if messages is not None:
            turns = self._messages.turns(as_list(messages, "the messages"), row.ignored_fields)
        elif roles.answer or roles.answers or roles.caption:
            turns, accepted = self._question_and_answer(row)
        else:
            raise RowProblem("no messages")
        if defaults.prompt:
            turns = _with_question(turns, defaults.prompt)
        if (roles.system or defaults.system) and not any(turn.role == "system" for turn in turns):
            system = as_text(row.only(roles.system, "system"), "the system prompt")
            system = system or defaults.system or ""
            turns = [Turn("system", (system,)), *turns] if system else turns
        if roles.options or roles.single_options:
            turns = _with_options(row, turns)
        return turns, accepted

    def _question_and_answer(self, row: _Row) -> tuple[list[Turn], tuple[str, ...]]:
        answer, accepted = self._answer(row)
        question = self._question(row)
        is_plain = type(question) is type(answer) is str and question[:1].isalnum()
        if is_plain and answer and not row.roles.history:  # fast path
            return [Turn("user", (question,)), Turn("assistant", (answer,), True)], accepted
        messages, ignored = self._messages, row.ignored_fields
        history = row.only(row.roles.history, "history")
        turns = [] if history is None else messages.turns(as_list(history, "the history"), ignored)
        if is_chat(prompt := unpacked(question)):  # TRL trains on the completion alone
            turns += (turn._replace(supervised=False) for turn in messages.turns(prompt, ignored))
            completion = unpacked(answer)
            answer = next(filter(is_chat, (completion, [completion])), answer)
        else:
            turns.append(messages.turn("user", question, ignored))
        if is_chat(answer):
            return turns + messages.turns(answer, ignored), accepted
        return [*turns, messages.turn("assistant", answer, ignored)], accepted

    def _question(self, row: _Row) -> Any:
        roles, defaults = row.roles, self._settings
        if not roles.question and not roles.input:
            return defaults.prompt or defaults.caption_prompt
        question = row.only(roles.question, "question")
        addition = row.only(roles.input, "question")
        if question is None and addition is None:
            if defaults.prompt:
                return defaults.prompt
            raise RowProblem(
                f"the question is empty. Set {self._key}.prompt, or write <image> to show the "
                "image alone"
            )
        if question is None or addition is None:
            return addition if question is None else question
        return f"{as_text(question, 'the question')}\n{as_text(addition, 'the input')}"

    def _answer(self, row: _Row) -> tuple[Any, tuple[str, ...]]:
        """The answer to train on, and all accepted ones if the row lists them."""
        roles = row.roles
        answer = row.only(roles.answer, "answer")
        if "prediction" in roles.answer and str(row.cells.get("cut")).lower() == "true":
            raise RowProblem(
                "the prediction was cut before its end. Run `tiletune predict` again with a higher "
                '--max-new-tokens, or complete it and set "cut" to false'
            )
        if isinstance(answer, str) and not roles.answers:
            return answer, ()
        accepted = accepted_texts(unpacked(row.only(roles.answers, "answer")))
        if (name := row.answer_column()) is None:
            return with_accepted(None, accepted)
        cell, stated = row.cells[name], "answer" in self._stated
        if name in roles.caption:
            row.read.append(name)
            answer = cell = unpacked(cell) if plain_name(name) == "captions" else cell
        if isinstance(answer, dict) and accepted and is_json_answer(answer):
            answer = as_json(answer)  # as in the predictions of `eval`
        if not isinstance(cell, list) or is_chat(cell) or (cell and is_parts(cell)):
            return with_accepted(answer, accepted)
        if self.lists_are_answers or is_structure(cell, name, stated):
            return with_accepted(written_list(cell, self.lists_are_answers), accepted)
        accepted += accepted_texts(cell)
        if cell and roles.answer and not stated and len(set(accepted)) > 1:
            raise RowProblem(
                f"the answer is the list {cell!r:.60}. If each item is a right answer, set "
                f"{self._key}.columns.answer={name}. To train on the list as JSON, call the "
                "column 'output'"
            )
        return with_accepted(None, accepted)

    def _with_images(self, row: _Row, turns: list[Turn]) -> list[Turn]:
        roles = row.roles
        cells: list[tuple[str | None, Any]] = []
        # Beside an embedded image, a file name or URL only says where it came from.
        for name in roles.image:
            row.read.append(name)
            if cells := _image_cells(row.cells[name]):
                break
        for name in roles.further_images:
            row.read.append(name)
            found = _image_cells(row.cells[name])
            is_numbered = len(found) == 1 and name[-1].isdigit()
            cells += [(f"<{plain_name(name)}>", found[0][1])] if is_numbered else found
        if len(cells) > MAX_IMAGES:
            raise RowProblem(_TOO_MANY_IMAGES)
        if roles.image_id and not cells and (images := self._by_id(row, turns)):
            return self.place(turns, images, {}, self._images)
        images, tags = [], {}
        for tag, cell in cells:
            images.append(self._images.find(cell))
            if tag:
                tags[tag] = images[-1]
        try:
            return self.place([*turns], images, tags, self._images)
        except RowProblem:  # the row may have a marker for each page, and not for each file
            return self.place(turns, self._images.pages(images), tags, self._images)

    def _by_id(self, row: _Row, turns: list[Turn]) -> list[ImageRef]:
        if any(not isinstance(p, str) or "</img>" in p for turn in turns for p in turn.parts):
            return []
        name = row.roles.image_id[0]
        row.read.append(name)
        try:
            return [self._images.find(cell) for _, cell in _image_cells(row.cells[name])]
        except RowProblem as problem:
            raise RowProblem(
                f"{problem}. Column {name!r} names it; {self._key}.columns.image='' trains on the "
                "text alone"
            ) from None

    def _check_text_alone(self, row: _Row) -> None:
        roles = row.roles
        if roles.image or roles.further_images or roles.text_alone:
            return
        for name in roles.input:
            if any(map(looks_like_image, as_items(row.cells[name]))):
                raise RowProblem(
                    f"column {name!r} seems to hold an image. Set {self._key}.columns.image={name}"
                )
        if not (roles.messages or roles.question or roles.input):
            raise RowProblem(
                f"a caption but no image. Name its column with {self._key}.columns.image"
            )


def _with_question(turns: list[Turn], prompt: str) -> list[Turn]:
    """Add `prompt` as the question, if the user turns have no text but image tags."""
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        at = sum(turn.role == "system" for turn in turns)
        return [*turns[:at], Turn("user", (prompt,)), *turns[at:]]
    if not all(_ONLY_IMAGE_TAGS.fullmatch(turns[index].text) for index in users):
        return turns
    for index in users:
        images = (part for part in turns[index].parts if not isinstance(part, str))
        turns[index] = Turn("user", (*images, turns[index].text.strip() + prompt))
    return turns


def _tools(row: _Row) -> str:
    for name in row.roles.tools:
        if tools := tool_definitions(row.cells[name]):
            row.read.append(name)
            return tools
    return ""


def _with_options(row: _Row, turns: list[Turn]) -> list[Turn]:
    names = [name for name in row.roles.options if not is_empty(row.cells[name])][:1]
    if names:
        options = row.cells[names[0]]
    else:
        names = list(row.roles.single_options)
        options = {name.strip()[-1]: row.cells[name] for name in names}
    shown = with_options(turns, options)
    if shown is not None:
        row.read += names
    return shown or turns


def _image_cells(cell: Any) -> list[tuple[str | None, Any]]:
    """Each image of a cell, and the tag that stands for it if the cell maps tags to images."""
    if type(cell) is str and cell[:1].isalnum():
        return [(None, cell)]
    cells: list[tuple[str | None, Any]] = []
    for item in cell if isinstance(cell, list) else as_items(cell):
        if isinstance(item, dict) and item and all(str(tag).startswith("<") for tag in item):
            cells += ((tag, image) for tag, image in item.items() if not holds_no_image(image))
        elif not holds_no_image(item):
            cells.append((None, item))
    return cells


def _check_turns(turns: list[Turn], refuses_placeholders: bool) -> int:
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
                has_tag = supervised and "<" in part
                if has_tag and refuses_placeholders and (tag := _PLACEHOLDERS.match(part)):
                    raise RowProblem(
                        f"the answer has the placeholder {tag[0].strip():.40}. Fill it in"
                    )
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
