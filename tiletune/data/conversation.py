"""The Conversation that every dataset format is read into, and the errors for a bad row."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tiletune.errors import UserError

# The largest input that is read. Each limit lies well above what real datasets hold.
MAX_PIXELS = 256_000_000  # the largest phone photos have 200 million
MAX_ROW_BYTES = 256 * 2**20  # a row may hold its images; also the limit for one download
MAX_CHARACTERS = 2_000_000  # of one conversation; the model's context holds about 500,000
MAX_NESTING = 100
MAX_IMAGES = 256
MAX_PAGES = 10_000  # of one PDF or TIFF
MAX_EPOCH_GROWTH = 1000  # of a weighted mix, over the number of its rows


class BadRow(UserError):
    def __init__(self, origin: str, cause: str) -> None:
        super().__init__(origin, cause)
        self.origin = origin
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


class RowProblem(Exception):
    """The cause of a BadRow, from code that does not know which row it works on."""


@contextmanager
def as_bad_row(origin: str) -> Iterator[None]:
    try:
        yield
    except RowProblem as problem:
        raise BadRow(origin, str(problem)) from None


class UnreadableFile(Exception):
    """What is wrong with an image file, worded to follow its name."""


class UnclearText(str):
    """A cell whose text may not be what the user sees. A row that reads it is bad."""

    problem: str


class Excerpt(NamedTuple):
    """A byte range of a file, such as a member of a tar shard. It is read on demand."""

    path: str
    start: int
    size: int

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return file.read(self.size)


class ImageRef(NamedTuple):
    """An image that has not been decoded."""

    name: str  # for messages
    source: str | bytes | Excerpt  # a path, the file's content, or its place in a shard
    identity: str = ""  # for the dataset's fingerprint. It does not change if the dataset is moved
    page: int | None = None  # of a PDF or a multi-page TIFF, from 1


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant", or "tool" or "ipython" for a tool's result
    parts: tuple[str | ImageRef, ...]
    supervised: bool = False
    tool_use: str = ""  # further fields of the message as JSON, such as its tool_calls

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def message_column(name: str) -> str:
    """How a message's unused field is listed in `Conversation.columns`."""
    return f"a message's {name}"


# Not frozen, because that would add a second per million rows.
@dataclass(slots=True)
class Conversation:
    origin: str  # such as train.jsonl:41
    turns: tuple[Turn, ...]
    accepted: tuple[str, ...] = ()  # every right answer, where the row lists them
    columns: tuple[str, ...] = field(default=(), compare=False)  # all of the row's column names
    read: tuple[str, ...] = field(default=(), compare=False)  # the columns that were used
    tools: str = ""  # tool definitions, as JSON
    rejected: tuple[Turn, ...] = ()  # a preference pair's rejected side, with its prompt
    is_dropped: bool = False  # under distillation, the teacher gave it no reply to train on

    @classmethod
    def from_prompt(
        cls,
        text: str,
        image_paths: Iterable[str | os.PathLike[str] | ImageRef] = (),
        system: str | None = None,
    ) -> Self:
        """A question to generate from. Its images come first, so that the text can see them."""
        images = [
            path if isinstance(path, ImageRef) else ImageRef(str(path), os.path.expanduser(path))
            for path in image_paths
        ]
        question = Turn("user", (*images, text))
        return cls("the prompt", (Turn("system", (system,)), question) if system else (question,))

    @property
    def images(self) -> list[ImageRef]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImageRef)]

    @property
    def answers(self) -> tuple[str, ...]:
        """The reference answers to `prompt()`."""
        last = self._last_answer()
        return self.accepted or tuple(t.text or t.tool_use for t in self.turns[last : last + 1])

    def sides(self) -> list[Self]:
        """[chosen, rejected] for a preference pair, or else [self]."""
        return [self, replace(self, turns=self.rejected)] if self.rejected else [self]

    def prompt(self) -> Self:
        """Everything before the last assistant turn."""
        return replace(self, turns=self.turns[: self._last_answer()], accepted=(), rejected=())

    def _last_answer(self) -> int:
        answers = (index for index, turn in enumerate(self.turns) if turn.role == "assistant")
        return max(answers, default=len(self.turns))
