"""Checks the columns that were not read, and refuses a row whose meaning depends on one."""

import os
import re
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from tiletune.data.conversation import ImageRef, RowProblem, Turn
from tiletune.data.formats.cells import as_items, is_empty
from tiletune.data.formats.columns import CAUTIONS, USUAL_NAMES, Row, UnclearColumns, plain_name
from tiletune.data.formats.image_finder import holds_no_image, looks_like_image
from tiletune.data.formats.image_placement import NO_RECORDINGS, images_in
from tiletune.data.formats.paths import leaves

_NO = {"false", "no", "0", "0.0", "-1"}
_BAD = {"bad", "incorrect", "wrong", "rejected", "undesirable"}
_YES = {"true", "yes", "1"}
_MARKS_AS_BAD = {"verdict": _NO | _BAD, "switch": {"false"}, "blame": _YES, "rejected": {"true"}}
IMAGE_REFERENCE = re.compile(
    r"(?!(has|is|n|no|num|with|use|uses|need|needs|requires|max|min|total)_)(.+_)?"
    r"(image|img|photo|picture|pic|screenshot)s?"
    r"(_?(id|name|path|file|filename|url|uri|link|key|hash|bytes|base64|b64|data|list)s?)?"
)
_FILE_NAME = re.compile(r"[^\n]{1,300}\.([a-z]\w{1,4})(#page=\d+)?", re.IGNORECASE)
_PDF = re.compile(r"\.pdf\s*($|[#?])", re.IGNORECASE)
_ORIGIN = re.compile(r"(image|img)?_?(file)?_?(path|name)?$|source|orig|raw|id$")
_OTHER_IMAGE = re.compile(r"(?!(image|img|photo)s?_?(url|uri|link)s?$).*(image|img|photo|picture)")
RECORDING_ID = re.compile(r"(video|audio)_?(id|name|key)s?")
_RECORDINGS = ("mp4", "mkv", "mov", "avi", "webm", "wav", "flac", "mp3", "ogg", "m4a")
_DOCUMENTS = ("pdf", "doc", "docx", "pptx", "xls", "xlsx", "heic", "svg", "dcm", "nii", "npy")
_PAGE = re.compile(r"page(_?(no|nr|num|number|idx|index))?")
_REGIONS = re.compile(r"objects|(gt_)?b?box(es|s)?|regions?|masks?")
_REGION_TAG = re.compile(r"<(ref-object|bbox|box|boxes|region|mask|objs?|expr)[0-9]*>")
_CONTEXT = re.compile(
    r"context|contexts|hint|passage|paragraph|document|table|lecture|background|ocr_text"
    r"|(.+_)?(option|choice)s?(_?list|_?[0-9]+)?|answer_[a-j]|candidates|score|reward|rating"
)
PAIR_CAUSE = "it is a preference pair. Set train.objective=dpo, or learn its chosen side alone"
_SKIP = "Remove such rows, or set data.bad_rows=skip"


class SuspectColumn(RowProblem):
    """A column, and a fault that is only guessed from it. The reader says how to overrule it."""


@lru_cache(maxsize=4096)
def may_matter(column: str) -> bool:
    """Whether an answer often depends on a column of this name, though not always."""
    return _CONTEXT.fullmatch(plain_name(column)) is not None


def refuse_other_tasks(row: Row) -> None:
    """Refuse a row with video or audio, a loss weight, a bad answer or a preference pair."""
    roles, cells = row.roles, row.cells
    for name in (name for name in roles["cautions"] if not is_empty(cells[name])):
        kind = next(kind for kind in CAUTIONS if name in roles[kind])
        word = str(cells[name]).strip().lower()
        if kind in ("video", "audio") and not all(map(holds_no_image, as_items(cells[name]))):
            raise SuspectColumn(name, f"the row has {kind} in column {name!r}. {NO_RECORDINGS}")
        if kind == "weight" and not re.fullmatch(r"1(\.0*)?|true", word):
            cause = f"column {name!r} gives the row a weight other than 1, which is not applied"
            raise SuspectColumn(name, f"{cause}. {_SKIP}")
        if word in _MARKS_AS_BAD.get(kind, ()):
            raise SuspectColumn(name, f"column {name!r} marks the answer as bad. {_SKIP}")
        if kind in ("chosen", "rejected") and word not in ("true", "false"):
            # Some preference sets repeat the chosen side in `messages`, for supervised training.
            chosen = [cells[other] for other in roles["chosen"]]
            picked = (plain_name(n).split(".")[-1] for n in roles["messages"] + roles["answer"])
            is_picked = any(re.fullmatch(CAUTIONS["chosen"], name) for name in picked)
            if not is_picked and not any(cells[n] in chosen for n in roles["messages"]):
                # Ignoring both sides of a true pair would leave only its history to learn.
                if roles["chosen"] and roles["rejected"]:
                    raise UnclearColumns(PAIR_CAUSE)
                raise SuspectColumn(name, PAIR_CAUSE)


def check_column(name: str, row: Row, turns: list[Turn]) -> None:
    """Refuse a verdict on the answer, the answer itself, and a value for a placeholder."""
    if (plain := plain_name(name)) == "label":  # KTO's verdict, unless it is a class or the answer
        word = str(row.cells[name]).strip().lower()
        is_kto = any(plain_name(column) == "completion" for column in row.roles["answer"])
        answer = next((turn.text for turn in reversed(turns) if turn.supervised), "")
        agrees = re.match(rf"\W*(no|false|{re.escape(word)})\b", answer, re.IGNORECASE)
        if word in _BAD | _NO if is_kto else word in {*_BAD, "false"} and not agrees:
            raise SuspectColumn(name, f"column {name!r} marks the answer as bad. {_SKIP}")
    if name in row.roles["answer"] and turns[-1].role == "user":
        raise UnclearColumns(f"the last message asks, and its answer is in column {name!r}")
    if _PAGE.fullmatch(plain) and row.finder.pages(shown := images_in(turns))[len(shown) :]:
        cause = f"column {name!r} may pick a page, but all would be shown"
        raise SuspectColumn(name, f"{cause}. Name the page as in file.pdf#page=2")
    if (is_region := _REGIONS.fullmatch(plain)) or may_matter(name):
        text = "\n".join(turn.text for turn in turns)
        regions = [tag[0] for tag in _REGION_TAG.finditer(text)] if is_region else []
        for tag in (f"<{name}>", f"{{{name}}}", *regions):
            if tag in text and f"</{tag[1:]}" not in text:  # with its end tag, it is markup
                cause = f"the placeholder {tag} stands for a value of column {name!r}"
                raise SuspectColumn(name, f"{cause}. Write the value into the text")


def check_imageless(row: Row) -> None:
    """Refuse a row without images that has no meaning as text alone."""
    roles, cells, asking = row.roles, row.cells, row.roles["messages"] + row.roles["asking"]
    if columns := roles["image"] + roles["more_images"]:
        if all(is_empty(cells[name]) for name in asking):
            raise RowProblem(f"column {columns[0]!r} names no image, and the row has no question")
    elif any(looks_like_image(item) for name in roles["input"] for item in as_items(cells[name])):
        raise UnclearColumns(f"column {roles['input'][0]!r} seems to hold an image")
    elif not asking:
        raise UnclearColumns("a caption but no image")


def check_files(name: str, row: Row, shown: list[ImageRef]) -> None:
    """Refuse a column that names a file which the model would not see."""
    cell, plain, wants_images = row.cells[name], plain_name(name), not row.is_text_alone
    lacks_image, finder = wants_images and not shown, row.finder
    is_stated = "image" in row.stated and row.roles["image"]
    for path, value in leaves(cell, name, lambda v: isinstance(v, dict) and "bytes" in v):
        value = value["bytes"] or value.get("path") if isinstance(value, dict) else value
        file = _FILE_NAME.fullmatch(value) if isinstance(value, str) else None
        suffix, is_image = file and file[1].lower(), looks_like_image(value)
        if suffix in _RECORDINGS or (lacks_image and RECORDING_ID.fullmatch(plain)):
            raise SuspectColumn(name, f"column {name!r} refers to video or audio. {NO_RECORDINGS}")
        is_named = not (is_stated or is_empty(value) or isinstance(value, bool))
        if lacks_image and (is_image or (is_named and IMAGE_REFERENCE.fullmatch(plain))):
            column = name if path.removeprefix(f"{name}.").isdigit() else path
            remedy = f"Set {finder.key}.columns.image={column} to show it"
            raise SuspectColumn(name, f"column {name!r} seems to hold an image. {remedy}")
        is_file = suffix in _DOCUMENTS or (file and finder.find_local(value))
        if (wants_images if is_image else is_file) and not _is_shown(value, plain, shown, row):
            cause = f"column {name!r} holds a further image or file, which the model would not see"
            raise SuspectColumn(name, f"{cause}. List it with the row's images")


def _is_shown(file: Any, column: str, shown: list[ImageRef], row: Row) -> bool:
    """Whether the file is among the images, or is only a record of where one came from."""
    found, is_usual = row.finder.find_local(file), column in USUAL_NAMES["image"]
    is_record = is_usual or bool(_ORIGIN.match(column))
    if found:
        is_origin = is_record and isinstance(found.source, str)
    else:  # `coco_url` says where an image came from, but `edited_image` is another image
        is_origin = is_record or not _OTHER_IMAGE.match(column)
    is_picture = isinstance(file, str) and looks_like_image(file) and not _PDF.search(file)
    if is_origin and is_picture and any("://" in file or type(i.source) is not str for i in shown):
        return True
    if any(file == image.name for image in shown):  # a member of a tar file
        return True
    if found and not (is_usual and "image" in row.stated):
        return any(_place(found) == _place(image) for image in shown)
    return any(is_usual or PurePath(i.name).stem == PurePath(str(file)).stem for i in shown)


def _place(image: ImageRef) -> str:
    return os.path.realpath(image.source) if isinstance(image.source, str) else image.identity
