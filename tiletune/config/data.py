"""The `data.*` keys."""

import codecs
import math
from dataclasses import dataclass, field

from omegaconf import MISSING

from tiletune.data.formats.columns import plain_name
from tiletune.errors import UserError

CHOICES: dict[str, tuple[str | None, ...]] = {
    "supervise": ("all", "last"),
    "overlong": ("cut", "drop"),
    "bad_rows": ("stop", "skip"),
    "image_fit": (None, "pad", "crop"),
}
CAPTION_PROMPT = "Describe this image."


class RowsInMemory(str):
    """A dataset's path, for rows that were given to the Python API and saved in `file`."""

    file: str


@dataclass
class Columns:
    """The columns to read, where their names are not among the usual ones."""

    messages: str | None = None
    image: str | None = None
    question: str | None = None
    answer: str | None = None
    system: str | None = None
    chosen: str | None = None
    rejected: str | None = None


@dataclass
class SourceConfig:
    """One dataset, and how to read it."""

    path: str = MISSING  # a file, folder, glob or hub id
    split: str | None = None  # of a folder or hub dataset; "train" if it has splits
    subset: str | None = None  # a hub dataset's configuration, or a dataset_info.json entry
    image_root: str | None = None  # relative image paths start here, not beside the data
    encoding: str | None = None  # of text files that are not Unicode, such as cp1252
    columns: Columns = field(default_factory=Columns)
    ignore_columns: list[str] = field(default_factory=list)  # whatever their names suggest
    prompt: str | None = None  # the question of rows that have none
    system: str | None = None  # the system prompt of rows that have none
    caption_prompt: str = CAPTION_PROMPT  # the question for captions, without `prompt`
    weight: float | None = None  # relative share of a mix; 1 if only other datasets state one


@dataclass
class DataConfig(SourceConfig):
    mix: list[SourceConfig] = field(default_factory=list)  # further datasets
    shuffle: bool = True
    group_by_image: bool = False
    workers: int | str = "auto"
    supervise: str = "all"  # assistant turns, or only the "last"
    max_tokens: int = 4096
    overlong: str = "cut"  # a longer sample loses its last turns, or "drop" leaves it out
    bad_rows: str = "stop"  # before the first step, or "skip" them
    allow_urls: bool = False
    chat_template: str | None = None  # a jinja file or a template's name, for the checkpoint's
    image_fit: str | None = None

    # These two are unannotated, so they are not keys.
    # Set where the columns are those of a run, and the file may have others.
    columns_are_optional = False
    # Set for a run of version 1, whose answers may be cut midway or end with no stop token.
    allows_open_endings = False

    def sources(self) -> dict[str, SourceConfig]:
        """Every dataset, by the prefix of its keys."""
        return {"data": self} | {f"data.mix.{i}": source for i, source in enumerate(self.mix)}

    def validate(self) -> None:
        for key, choices in CHOICES.items():
            if getattr(self, key) not in choices:
                known = " or ".join(filter(None, choices))
                raise UserError(f"data.{key} is {getattr(self, key)!r}. Use {known}.")
        if self.max_tokens < 2:
            raise UserError(f"data.max_tokens is {self.max_tokens}. Use 2 or more.")
        for key, source in self.sources().items():
            _validate_source(key, source)


def _validate_source(key: str, source: SourceConfig) -> None:
    if source.weight is not None and not 0 < source.weight < math.inf:
        raise UserError(f"{key}.weight is {source.weight}. Use a number above 0.")
    if source.columns.messages and (source.columns.question or source.columns.answer):
        raise UserError(
            f"{key}.columns names both messages and a question or answer. Keep one of the two."
        )
    for purpose, name in vars(source.columns).items():
        if name and plain_name(name) in map(plain_name, source.ignore_columns):
            raise UserError(
                f"{name!r} is both {key}.columns.{purpose} and in {key}.ignore_columns. Keep one."
            )
    if source.encoding is not None:
        try:
            codecs.lookup(source.encoding)
        except LookupError:
            raise UserError(
                f"{key}.encoding is {source.encoding!r}, which Python does not know. "
                "Use a name such as cp1252, shift_jis or gb18030."
            ) from None
