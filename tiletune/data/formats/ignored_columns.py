"""Checks the columns that were not read, and refuses a row whose meaning depends on one."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tiletune.data.conversation import ImageRef, RowProblem, Turn
from tiletune.data.formats.cells import as_items, is_empty
from tiletune.data.formats.columns import PAIR_REMEDY, ColumnRoles, plain_name
from tiletune.data.formats.image_finder import ImageFinder, holds_no_image, looks_like_image
from tiletune.data.formats.image_placement import NO_RECORDINGS

_NO = {"false", "no", "0", "0.0", "-1"}
_BAD = {"bad", "incorrect", "wrong", "rejected", "undesirable"}
_MARKS_AS_BAD = {
    "verdict": _NO | _BAD,
    "switch": {"false"},
    "blame": {"true", "yes", "1"},
    "rejected": {"true"},
}
_ONE = re.compile(r"1(\.0*)?|true")
_IMAGE_REFERENCE = re.compile(
    r"(?!(has|is|n|no|num|with|use|uses|need|needs|requires|max|min|total)_)(.+_)?"
    r"(image|img|photo|picture|pic|screenshot)s?"
    r"(_?(id|name|path|file|filename|url|uri|link|key|hash|bytes|base64|b64|data|list)s?)?"
)
_RECORDING_ID = re.compile(r"(video|audio)_?(id|name|key)s?")
_VIDEO_FILE = re.compile(r"[^\n]{1,300}\.(mp4|mkv|mov|avi|webm)", re.IGNORECASE)
_AUDIO_FILE = re.compile(r"[^\n]{1,300}\.(wav|flac|mp3|ogg|m4a)", re.IGNORECASE)
_REGIONS = re.compile(r"objects|(gt_)?b?box(es|s)?|regions?|masks?")
_REGION_TAG = re.compile(r"<(ref-object|bbox|box|boxes|region|mask|objs?|expr)[0-9]*>")
_CONTEXT = re.compile(
    r"context|contexts|hint|passage|paragraph|document|table|lecture|background|ocr_text"
    r"|(.+_)?(option|choice)s?(_?list|_?[0-9]+)?|answer_[a-j]|candidates|score|reward|rating"
)
_SKIP = "Remove such rows, or set data.bad_rows=skip"


def may_matter(column: str) -> bool:
    """Whether an answer often depends on a column of this name, though not always."""
    return _CONTEXT.fullmatch(plain_name(column)) is not None


@lru_cache(maxsize=4096)
def _may_be_referred_to(plain: str) -> bool:
    return bool(_REGIONS.fullmatch(plain) or _CONTEXT.fullmatch(plain))


def _guessed_problem(name: str, key: str, cause: str) -> RowProblem:
    """An error for a fault that was only guessed from a column, with the way to overrule it."""
    remedy = f"If the column does not matter, set {key}.ignore_columns=[{plain_name(name)}]"
    return RowProblem(f"{cause}. {remedy}")


def _word(cell: Any) -> str:
    return str(cell).strip().lower()


def refuse_other_tasks(row: dict[str, Any], roles: ColumnRoles, key: str) -> None:
    """Refuse a row with video or audio, a loss weight, a bad answer or a preference pair."""
    for name, kind in roles.cautions:
        cell = row[name]
        if is_empty(cell):
            continue
        if kind in ("video", "audio") and not all(map(holds_no_image, as_items(cell))):
            raise _guessed_problem(
                name, key, f"the row has {kind} in column {name!r}. {NO_RECORDINGS}"
            )
        if kind == "weight" and not _ONE.fullmatch(_word(cell)):
            cause = f"column {name!r} gives the row a weight other than 1, which is not applied"
            raise _guessed_problem(name, key, f"{cause}. {_SKIP}")
        flag = _word(cell) if not isinstance(cell, list | dict) else ""
        if flag in _MARKS_AS_BAD.get(kind, ()):
            raise _guessed_problem(name, key, f"column {name!r} marks the answer as bad. {_SKIP}")
        if kind in ("chosen", "rejected") and flag not in ("true", "false"):
            # Some preference sets repeat the chosen side in `messages`, for supervised training.
            chosen = [row[other] for other in roles.chosen]
            if not roles.trains_on_chosen and not any(row[m] in chosen for m in roles.messages):
                cause = PAIR_REMEDY.format(key=key)
                # Ignoring both sides of a true pair would leave only its history to learn.
                is_pair = {"chosen", "rejected"} <= {kind for _, kind in roles.cautions}
                raise RowProblem(cause) if is_pair else _guessed_problem(name, key, cause)


def account_for(
    row: dict[str, Any],
    unread: Iterable[str],
    roles: ColumnRoles,
    turns: list[Turn],
    finder: ImageFinder,
) -> None:
    images = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
    for name in unread:
        if not is_empty(row[name]):
            try:
                _check_column(name, row[name], roles, turns, images, finder)
            except RowProblem as problem:
                raise _guessed_problem(name, finder.key, str(problem)) from None


def _check_column(
    name: str,
    cell: Any,
    roles: ColumnRoles,
    turns: list[Turn],
    images: list[ImageRef],
    finder: ImageFinder,
) -> None:
    is_word = isinstance(cell, str) and len(cell) <= 64 and "." not in cell  # such as an id
    plain = plain_name(name)
    if plain == "label":
        _check_label(name, cell, roles, turns)
    if name in roles.answer and turns[-1].role == "user":
        raise RowProblem(
            f"the messages end with a question, and its answer is in column {name!r}. Set "
            f"{finder.key}.columns.question={roles.messages[0]} to read the two together"
        )
    # Beside images, a video's name only says where the frames came from. Audio would be lost.
    file = cell.get("path") if isinstance(cell, dict) else cell
    if not is_word and isinstance(file, str) and _AUDIO_FILE.fullmatch(file):
        raise RowProblem(f"column {name!r} refers to video or audio. {NO_RECORDINGS}")
    if not images and not roles.text_alone:
        _check_no_media(name, cell, roles, finder.key)
    elif not is_word and not roles.image_is_stated and _is_another_image(cell, images, finder):
        raise RowProblem(
            f"column {name!r} holds a further image. List all in one column, or name the only "
            f"one to read with {finder.key}.columns.image"
        )
    if _may_be_referred_to(plain):
        _check_placeholders(name, turns)


def _check_label(name: str, cell: Any, roles: ColumnRoles, turns: list[Turn]) -> None:
    """A label is KTO's verdict on the answer, unless it is a class or the answer itself."""
    word = _word(cell)
    is_kto = any(plain_name(column) == "completion" for column in roles.answer)
    if word in _BAD or word == "false" or (is_kto and word in _NO):
        answer = next((turn.text for turn in reversed(turns) if turn.supervised), "")
        agrees = re.match(rf"\W*(no|false|{re.escape(word)})\b", answer, re.IGNORECASE)
        if is_kto or not agrees:
            raise RowProblem(f"column {name!r} marks the answer as bad. {_SKIP}")


def _check_no_media(name: str, cell: Any, roles: ColumnRoles, key: str) -> None:
    first = next((item for item in as_items(cell) if not holds_no_image(item)), None)
    plain = plain_name(name)
    file = str(first.get("path") if isinstance(first, dict) else first)
    if _RECORDING_ID.fullmatch(plain) or _VIDEO_FILE.fullmatch(file) or _AUDIO_FILE.fullmatch(file):
        raise RowProblem(f"column {name!r} refers to video or audio. {NO_RECORDINGS}")
    if first is None or isinstance(first, bool) or roles.image_is_stated:
        return
    if _IMAGE_REFERENCE.fullmatch(plain) or looks_like_image(first):
        raise RowProblem(
            f"column {name!r} seems to hold an image. Set {key}.columns.image={name} "
            f"to use it, or {key}.columns.image='' to train on the text alone"
        )
    if isinstance(first, dict) and any(map(looks_like_image, first.values())):
        raise RowProblem(f"a field of column {name!r} holds an image. Give it a column of its own")


def _is_another_image(cell: Any, images: list[ImageRef], finder: ImageFinder) -> bool:
    """A file name beside embedded bytes, or of a missing file, only records an image's origin."""

    def differs(image: ImageRef, other: ImageRef) -> bool:
        return type(image.source) is type(other.source) and _name_or_digest(
            image
        ) != _name_or_digest(other)

    others = filter(None, map(finder.find_local, filter(looks_like_image, as_items(cell))))
    return bool(images) and any(all(differs(image, other) for image in images) for other in others)


def _name_or_digest(image: ImageRef) -> str:
    return os.path.basename(image.source) if isinstance(image.source, str) else image.identity


def _check_placeholders(name: str, turns: list[Turn]) -> None:
    text = "\n".join(turn.text for turn in turns)
    tags = [f"<{name}>", f"{{{name}}}"]
    if _REGIONS.fullmatch(plain_name(name)):
        tags += dict.fromkeys(tag[0] for tag in _REGION_TAG.finditer(text))
    for tag in tags:
        if tag in text and f"</{tag[1:]}" not in text:  # with its end tag, it is markup
            raise RowProblem(
                f"the placeholder {tag} stands for a value of column {name!r}. Write the value "
                "into the text, in the form that the model should use"
            )
