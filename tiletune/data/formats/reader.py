"""Reads a row of any format as a Conversation."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tiletune.data.conversation import MAX_IMAGES, Conversation, ImageRef, RowProblem, Turn
from tiletune.data.formats import answers, ignored_columns, label_studio, plain_text
from tiletune.data.formats.cells import as_list, as_text, is_empty, unpacked
from tiletune.data.formats.columns import Roles, Row, UnclearColumns, assign_columns, plain_name
from tiletune.data.formats.image_finder import ImageFinder, image_cells
from tiletune.data.formats.image_placement import images_in, place_images
from tiletune.data.formats.messages import MessageReader, is_chat
from tiletune.data.formats.paths import at_path
from tiletune.data.formats.providers import standard_row
from tiletune.data.formats.suggestions import with_suggestion
from tiletune.data.formats.tools import tool_definitions

_ONLY_IMAGE_TAGS = re.compile(r"(\s|<\|?image\|?>)*")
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


class RowReader:
    """Reads rows for SFT. Subclasses read preference pairs, prompts, and older releases' rows."""

    needs_answers = True
    answer_purposes: tuple[str, ...] = ("answer",)
    remark = ""  # for the run's summary
    message_reader = MessageReader
    standard_row = staticmethod(standard_row)
    from_text = staticmethod(plain_text.from_text)
    check_caption = staticmethod(plain_text.check_caption)
    check_files = staticmethod(ignored_columns.check_files)
    check_imageless = staticmethod(ignored_columns.check_imageless)
    place = staticmethod(place_images)
    placeholders = re.compile(r"(\s*<(bbox|ref-object)>)+\s*\Z|<\|?image\|?>(\r?\n|\s*\Z)")

    def __init__(self, settings: Settings) -> None:
        self._settings, self._stated, self._images = settings, settings.columns, settings.images
        self._key = settings.images.key
        self._messages = self.message_reader(settings.images, settings.tags)
        self._paths = [name for name in self._stated.values() if "." in name]
        self._roles: dict[tuple[str, ...], Roles] = {}
        self.lists_are_answers = False  # if so, ["cat"] and [] are answers in JSON too
        self.option_form = "text"

    def header_problem(self, names: Sequence[str]) -> str | None:
        """Why these cannot be a table's column names, if they cannot."""
        paths = [path for path in self._paths if path.partition(".")[0] in names]
        try:
            row = self._row(dict.fromkeys((*names, *paths), ""))
        except RowProblem as problem:
            return str(problem)
        is_enough = len(row.cells) > 1 or row.roles["messages"] or not self.needs_answers
        return None if is_enough else f"{names[0]} is the only column"

    def answer_forms(self, cells: Any) -> Counter[str]:
        """What the row says of its answer column: "list", or the ways to name an option."""
        forms: Counter[str] = Counter()
        with suppress(RowProblem):
            row = self._row(self._as_columns(cells))
            if self.needs_answers and (name := row.answer_column()):
                forms["list"] += answers.is_structure(self.from_text(row, name), name, row)
            if row.roles["options"] or row.roles["option"]:
                forms.update(answers.option_forms(row, self._turns(row)[0]))
        return forms

    def conversation(self, cells: Any, origin: str) -> Conversation:
        cells = self._as_columns(cells)
        try:
            return self.read(self._row(cells), origin)
        except UnclearColumns as problem:
            row = Row(cells, self.assign_roles(tuple(cells)), self._images, self._stated, [], [])
            raise RowProblem(with_suggestion(str(problem), row, self.answer_purposes)) from None
        except ignored_columns.SuspectColumn as problem:
            column, cause = problem.args
            names = sorted({*self._settings.ignored, plain_name(column)})
            items = (n if re.fullmatch(r"[\w.]+", n) else shlex.quote(f'"{n}"') for n in names)
            key = f"{self._key}.ignore_columns=[{','.join(items)}]"
            raise RowProblem(f"{cause}. If the column does not matter, set {key}") from None

    def _as_columns(self, cells: Any) -> dict[str, Any]:
        """The row in a standard format, with a column for each path that the user names."""
        if isinstance(cells, list):
            cells = {self._stated.get("messages") or "messages": cells}
        if not isinstance(cells, dict):
            raise RowProblem(f"the row should be an object with named fields, but is {cells!r:.60}")
        cells = label_studio.flattened(cells)
        row = self.standard_row(cells, self._stated.values())
        for path in self._paths:
            if path not in row and (value := at_path(cells, path)) is not None:
                row = row | {path: value}
        return row

    def _row(self, cells: dict[str, Any]) -> Row:
        if (roles := self._roles.get(names := tuple(cells))) is None:
            self.check_roles(roles := self.assign_roles(names), names)
            if len(self._roles) < _REMEMBERED_HEADERS:
                self._roles[names] = roles
        return Row(cells, roles, self._images, self._stated, [], [])

    def assign_roles(self, names: tuple[str, ...]) -> Roles:
        considered = [name for name in names if plain_name(name) not in self._settings.ignored]
        return assign_columns(considered, self._stated, self._settings.optional)

    def check_roles(self, roles: Roles, names: tuple[str, ...]) -> None:
        for key, text in (("prompt", self._settings.prompt), ("system", self._settings.system)):
            if name := next((name for name in names if f"{{{name}}}" in (text or "")), None):
                cause = f"{self._key}.{key} has {{{name}}}, which no column fills in"
                raise RowProblem(f"{cause}. Write each row's own text into a column")
        for purpose in ("messages", "question", "answer", *self.answer_purposes):
            wanted = purpose not in self._settings.optional and self._stated.get(purpose)
            if wanted and not roles[purpose]:
                raise UnclearColumns(f"no column {wanted!r} for {self._key}.columns.{purpose}")
        if roles["messages"] or "rejected" in self.answer_purposes:
            return
        if not (roles["reply"] or roles["classes"]):
            pair = ignored_columns.PAIR_CAUSE
            raise UnclearColumns(pair if roles["chosen"] else "no messages and no answer")
        # An answer implies a question, so it would be wrong to make one up as for a caption.
        asks = roles["asking"] or roles["stated"] or self._settings.prompt
        if (roles["answer"] or roles["answers"]) and not asks:
            raise UnclearColumns(f"an answer but no question. {self._key}.prompt gives one to all")

    def read(self, row: Row, origin: str) -> Conversation:
        roles, cells = row.roles, row.cells
        if roles["cautions"]:
            ignored_columns.refuse_other_tasks(row)
        turns, accepted = self._turns(row)
        if roles["options"] or roles["option"]:
            turns = self._with_options(row, turns)
        turns, tools = self._with_images(row, turns), ""
        for name in roles["tools"]:
            if not tools and (tools := tool_definitions(cells[name])):
                row.read.append(name)
        for name in roles["considered"] if len(row.read) < len(cells) else ():
            is_id = name in roles["ids"] and isinstance(cells[name], str) and "." not in cells[name]
            if not (is_id or name in row.read or is_empty(cells[name])):
                self.check_unread(name, row, turns, images_in(turns))
        if not (plain_text.check_turns(turns, self.placeholders) or row.is_text_alone):
            self.check_imageless(row)
        names, read = (*cells, *row.ignored_fields), (*row.read, *roles["opened"])
        return Conversation(origin, tuple(turns), accepted, names, read, tools)

    def check_unread(self, name: str, row: Row, turns: list[Turn], images: list[ImageRef]) -> None:
        ignored_columns.check_column(name, row, turns)
        self.check_files(name, row, images)

    def _with_options(self, row: Row, turns: list[Turn]) -> list[Turn]:
        return answers.with_options(row, turns, self.option_form)

    def _turns(self, row: Row) -> tuple[list[Turn], tuple[str, ...]]:
        roles, defaults, ignored = row.roles, self._settings, row.ignored_fields
        accepted: tuple[str, ...] = ()
        if roles["messages"] and (messages := row.take("messages")) is not None:
            turns = self._messages.turns(as_list(messages, "the messages"), ignored)
        elif roles["reply"] or roles["classes"]:
            answer, accepted = self._answer(row)
            turns = self._exchange(row, self._question(row), answer)
        else:
            raise RowProblem("no messages")
        if defaults.prompt:
            turns = _with_question(turns, defaults.prompt)
        if (roles["system"] or defaults.system) and not any(t.role == "system" for t in turns):
            system = self._messages.system(row.take("system"), ignored) or defaults.system
            turns = [Turn("system", (system,)), *turns] if system else turns
        return turns, accepted

    def _exchange(self, row: Row, question: Any, answer: Any) -> list[Turn]:
        is_plain = type(question) is type(answer) is str and question[:1].isalnum()
        if is_plain and answer and not row.roles["history"]:  # fast path
            return [Turn("user", (question,)), Turn("assistant", (answer,), True)]
        messages, ignored = self._messages, row.ignored_fields
        history = row.take("history")
        turns = [] if history is None else messages.turns(as_list(history, "the history"), ignored)
        if is_chat(prompt := unpacked(question)):  # TRL trains on the completion alone
            turns += (turn._replace(supervised=False) for turn in messages.turns(prompt, ignored))
            completion = unpacked(answer)
            answer = next(filter(is_chat, (completion, [completion])), answer)
        else:
            turns.append(messages.turn("user", question, ignored))
        if is_chat(answer):
            return turns + messages.turns(answer, ignored)
        return [*turns, messages.turn("assistant", answer, ignored)]

    def _question(self, row: Row) -> Any:
        if not row.roles["asking"]:
            return self._settings.prompt or self._settings.caption_prompt
        row.read += row.roles["asking"]
        first, second = row.filled("question"), row.roles["input"] and row.filled("input")
        if first and second:
            return "\n".join(as_text(self.from_text(row, n), f"{n!r}") for n in (first, second))
        if name := first or second:
            return self.from_text(row, name)
        if not self._settings.prompt:
            remedy = f"Set {self._key}.prompt, or write <image> to show the image alone"
            raise RowProblem(f"the question is empty. {remedy}")
        return self._settings.prompt

    def _answer(self, row: Row) -> tuple[Any, tuple[str, ...]]:
        """The answer to train on, and all accepted ones if the row lists them."""
        roles, name = row.roles, row.answer_column()
        if answers.is_one_hot(row):
            return answers.one_hot_classes(row), ()
        if not roles["reply"]:
            raise UnclearColumns("no messages and no answer")
        if name == "prediction" and str(row.cells.get("cut")).lower() == "true":
            remedy = 'Predict with a higher --max-new-tokens, or complete it and set "cut" to false'
            raise RowProblem(f"the prediction was cut before its end. {remedy}")
        row.read += roles["answer"] or filter(None, [name])
        if name in roles["caption"]:
            self.check_caption(row, name)
        cell = self.from_text(row, name) if name else None
        if isinstance(cell, str) and not roles["answers"]:
            return cell, ()
        if listed := row.filled("answers"):
            self.from_text(row, listed)  # for its checks
        return answers.listed_answer(row, name or "", cell, self.lists_are_answers)

    def _with_images(self, row: Row, turns: list[Turn]) -> list[Turn]:
        roles = row.roles
        cells: list[tuple[str | None, Any]] = []
        # Beside an embedded image, a file name or URL only says where it came from.
        for name in roles["image"]:
            row.read.append(name)
            if cells := image_cells(row.cells[name]):
                break
        for name in roles["more_images"]:
            row.read.append(name)
            found = image_cells(row.cells[name])
            is_numbered = len(found) == 1 and name[-1].isdigit()
            cells += [(f"<{plain_name(name)}>", found[0][1])] if is_numbered else found
        images = [self._images.find(c) for _, c in cells[: MAX_IMAGES + 1]]  # more make a bad row
        tags = {tag: image for (tag, _), image in zip(cells, images, strict=False) if tag}
        images = self._by_id(row, turns) if roles["image_id"] and not cells else images
        try:
            return self.place([*turns], images, tags, self._images)
        except RowProblem:  # the row may have a marker for each page, and not for each file
            return self.place(turns, self._images.pages(images), tags, self._images)

    def _by_id(self, row: Row, turns: list[Turn]) -> list[ImageRef]:
        if any(not isinstance(p, str) or "</img>" in p for turn in turns for p in turn.parts):
            return []
        row.read.append(name := row.roles["image_id"][0])
        try:
            return [self._images.find(cell) for _, cell in image_cells(row.cells[name])]
        except RowProblem as problem:
            remedy = f"{self._key}.columns.image='' trains on the text alone"
            raise RowProblem(f"{problem}. Column {name!r} names it; {remedy}") from None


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
