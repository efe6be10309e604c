"""Assigns a row's columns to purposes, such as question, answer and image."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tiletune.data.conversation import RowProblem
from tiletune.data.formats.cells import is_empty

if TYPE_CHECKING:  # the config imports this file, and must not wait for torch
    from tiletune.data.formats.image_finder import ImageFinder

# Each purpose's columns, the likeliest first. "considered" has all but those in ignore_columns.
Roles = dict[str, tuple[str, ...]]

USUAL_NAMES = {
    "messages": (
        *("messages", "conversations", "conversation", "texts", "dialog", "dialogue", "chat"),
    ),
    "image": (
        *("images", "image", "file_names", "file_name", "image_paths", "image_path", "image_files"),
        *("image_file", "image_name", "img", "img_path", "filename", "image_urls", "image_url"),
    ),
    "question": ("question", "query", "prompt", "instruction"),
    "input": ("input",),  # Alpaca's second half of the question
    "answer": ("answer", "response", "output", "completion"),
    "answers": ("answers",),
    "caption": ("caption", "captions", "text", "description", "label"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "image_id": ("image_id", "image_ids", "imageid", "img_id", "pdf"),  # if it has no other image
    "options": ("options", "choices", "answer_choices", "answer_options", "candidates"),
}
_SIDE = "(response|answer|message|output|completion|conversation|text)s?"
_FILE = "s?(_?(path|file|file_?name|url|uri|bytes|data|[0-9]+)s?)?"
# Columns that are not read, but may show that the row is unfit for supervised fine-tuning.
CAUTIONS = {
    "video": f"video{_FILE}",
    "audio": f"audio{_FILE}",
    "chosen": rf"({_SIDE}_)?chosen|(chosen|preferred)_{_SIDE}",
    "rejected": rf"({_SIDE}_)?rejected|rejected_{_SIDE}",
    "verdict": r"kto_tag|thumbs_up|is_(correct|good|accepted|desirable)|desirable",
    "switch": r"loss|correct|accepted|preferred",  # these may hold numbers, so only false counts
    "blame": r"is_(bad|wrong|incorrect|rejected)",
    "weight": r"((loss|sample|example)_)?weight|loss_(scale|mask)",
}
FURTHER_IMAGE = re.compile(r"image_?\d+|.+_file_names?")
_PATTERNS = CAUTIONS | {"more_images": FURTHER_IMAGE.pattern, "option": "((option|choice)_?)?[a-j]"}
# Words in another name that hint at a purpose, the strongest first.
HINTS = {
    "question": ("question|query|prompt|instruction|problem|^q$",),
    "chosen": ("chosen|prefer|accept|good|better|win",),
    "rejected": ("reject|bad|worse|lose",),
    "answer": ("chosen|good|answer|response|output|target|truth|^gt$", "label", "caption|text"),
}
_BOOKKEEPING = re.compile(
    r"(.*_)?(|ids?|idx|index|uu?id|key|hash|md5|sha\d*|url|(file)?path|file|filename|source|split"
    r"|fold|licen[cs]e|lang|language|date|time|timestamp|at|width|height|size|page|status|dataset"
    r"|conf(idence)?|human_or_machine)"
)


class UnclearColumns(RowProblem):
    """A fault that data.columns can mend. The reader adds the row, and keys that would read it."""


@dataclass(slots=True)
class Row:
    """A row's cells, and a record of which columns were read."""

    cells: dict[str, Any]
    roles: Roles
    finder: "ImageFinder"
    stated: Mapping[str, str]  # the user's column for each purpose
    read: list[str]
    ignored_fields: list[str]  # of messages

    @property
    def is_text_alone(self) -> bool:
        return self.stated.get("image") == ""

    def filled(self, purpose: str) -> str | None:
        """Whichever of the purpose's columns has a value."""
        chosen = None
        for name in self.roles[purpose]:
            if is_empty(self.cells[name]):
                continue
            if chosen is not None and self.cells[chosen] != self.cells[name]:
                remedy = f"Choose one, as in {self.finder.key}.columns.{purpose}={chosen}"
                raise RowProblem(f"both {chosen!r} and {name!r} could be the {purpose}. {remedy}")
            chosen = chosen or name
        return chosen

    def take(self, purpose: str) -> Any:
        self.read += self.roles[purpose]
        return None if (name := self.filled(purpose)) is None else self.cells[name]

    def answer_column(self) -> str | None:
        names = self.roles["answer"] if self.roles["answers"] else self.roles["reply"]
        if len(names) < 2:  # even if it is empty, since [] may be an answer
            return names[0] if names else None
        filled = (name for name in names if not is_empty(self.cells[name]))
        return self.filled("answer") or next(filled, names[0])


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


@lru_cache(maxsize=4096)
def is_bookkeeping(name: str) -> bool:
    """Whether a column of this name is surely neither a question nor an answer."""
    return bool(_BOOKKEEPING.fullmatch(plain_name(re.sub(r"Id$|\.|^Unnamed: .*", "_", name))))


def called(wanted: str, names: Iterable[str]) -> tuple[str, ...]:
    similar = tuple(n for n in names if wanted and plain_name(str(n)) == plain_name(wanted))
    return (wanted,) if wanted in similar else similar


def assign_columns(names: list[str], stated: Mapping[str, str], optional: Container[str]) -> Roles:
    """`stated` maps a purpose to the user's column for it, or to "" to leave it unread."""
    stated = {p: name for p, name in stated.items() if p not in optional or called(name, names)}
    roles = {purpose: called(wanted, names) for purpose, wanted in stated.items()}
    taken = [name for columns in roles.values() for name in columns]
    roles["opened"] = tuple(n for n in names if any(path.startswith(f"{n}.") for path in taken))
    free = [name for name in names if name not in (*taken, *roles["opened"])]
    if stated.get("question") or stated.get("answer"):
        roles.setdefault("messages", ())
    if stated.get("answer"):
        roles["caption"] = roles["answers"] = ()
    if "image" in stated:
        roles["more_images"] = roles["image_id"] = ()
    for purpose, usual in USUAL_NAMES.items():
        roles.setdefault(purpose, tuple(n for a in usual for n in free if plain_name(n) == a))
    for purpose, pattern in _PATTERNS.items():
        roles.setdefault(purpose, tuple(n for n in free if re.fullmatch(pattern, plain_name(n))))
    if not any(roles[purpose] for purpose in ("messages", "answer", "answers", "caption")):
        roles["answer"] = () if "answer" in stated else called("prediction", free)  # predict's own
    roles["option"] = roles["option"] if len(roles["option"]) > 1 else ()
    roles["reply"] = (*roles["answer"], *roles["answers"]) or roles["caption"]
    roles["asking"] = roles["question"] + roles["input"]
    roles["stated"] = tuple(purpose for purpose in ("question", "answer") if purpose in stated)
    unused = [n for n in free if n in roles["caption"] or not any(n in r for r in roles.values())]
    telling = () if roles["asking"] else ("question_id",)  # it shows that a column is the question
    roles["beside_caption"] = tuple(n for n in unused if n in telling or not is_bookkeeping(n))
    roles["ids"] = tuple(n for n in free if n in ("", "id", "idx", "index", "question_id", "uid"))
    roles["cautions"] = tuple(name for kind in CAUTIONS for name in roles[kind])
    # With an image and no answer, the other columns may be one-hot classes.
    others = tuple(n for n in free if n not in roles["image"] + roles["question"] + roles["ids"])
    others = () if roles["asking"] and roles["option"] else others  # a multiple choice
    is_caption = roles["caption"] and len(roles["beside_caption"] + roles["option"]) == 1
    is_answered = is_caption or any(roles[p] for p in ("answer", "answers", "messages", "chosen"))
    roles["classes"] = others if roles["image"] and len(others) > 1 and not is_answered else ()
    return roles | {"considered": tuple(names)}
