"""Assigns a row's columns to purposes, such as question, answer and image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tiletune.data.conversation import RowProblem

USUAL_NAMES = {
    "messages": (
        "messages",
        "conversations",
        "conversation",
        "texts",
        "dialog",
        "dialogue",
        "chat",
    ),
    "image": (
        *("images", "image", "file_names", "file_name", "image_paths", "image_path", "image_files"),
        *("image_file", "image_name", "img", "img_path", "filename", "image_urls", "image_url"),
    ),
    "question": ("question", "query", "prompt", "instruction"),
    "input": ("input",),
    "answer": ("answer", "response", "output", "completion"),
    "answers": ("answers",),
    "caption": ("caption", "captions", "text", "description", "label"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "image_id": ("image_id", "image_ids", "imageid", "img_id"),
    "options": ("options", "choices", "answer_choices", "answer_options", "candidates"),
}
_SIDE = "(response|answer|message|output|completion|conversation|text)s?"
SIDE_NAMES = {
    "chosen": re.compile(rf"({_SIDE}_)?chosen|(chosen|preferred)_{_SIDE}"),
    "rejected": re.compile(rf"({_SIDE}_)?rejected|rejected_{_SIDE}"),
}
# Columns that are not read, but may show that the row is unfit for supervised fine-tuning.
_CAUTIONS = {
    **{
        kind: re.compile(rf"{kind}s?(_?(path|file|file_?name|url|uri|bytes|data|[0-9]+)s?)?")
        for kind in ("video", "audio")
    },
    **SIDE_NAMES,
    "verdict": re.compile(r"kto_tag|thumbs_up|is_(correct|good|accepted|desirable)|desirable"),
    "switch": re.compile(
        r"loss|correct|accepted|preferred"
    ),  # flags that may also hold numbers, so only "false" counts
    "blame": re.compile(r"is_(bad|wrong|incorrect|rejected)"),
    "weight": re.compile(r"((loss|sample|example)_)?weight|loss_(scale|mask)"),
}
PAIR_REMEDY = (
    "it is a preference pair. To train on pairs, set train.objective=dpo. To learn the chosen side "
    "alone, name its column as {key}.columns.answer and the prompt's as {key}.columns.question"
)
_OPTION = re.compile(r"((option|choice)_?)?[a-j]")
FURTHER_IMAGE = re.compile(r"image_?\d+|.+_file_names?")


@dataclass(frozen=True)
class ColumnRoles:
    """The row's column names for each purpose, the likeliest first."""

    considered: tuple[str, ...]  # all columns but those in ignore_columns
    messages: tuple[str, ...]
    image: tuple[str, ...]
    question: tuple[str, ...]
    input: tuple[str, ...]  # Alpaca's second half of the question
    answer: tuple[str, ...]
    answers: tuple[str, ...]
    caption: tuple[str, ...]
    system: tuple[str, ...]
    history: tuple[str, ...]
    image_id: tuple[str, ...]  # read where a row has no other image
    options: tuple[str, ...]
    tools: tuple[str, ...]
    further_images: tuple[str, ...]  # image_1, image_2: all are read
    single_options: tuple[str, ...]  # A, B, option_c
    chosen: tuple[str, ...]
    cautions: tuple[tuple[str, str], ...]  # a column, and which of _CAUTIONS it is
    trains_on_chosen: bool
    image_is_stated: bool
    text_alone: bool


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def assign_columns(
    names: Sequence[str], stated: Mapping[str, str], key: str, has_prompt: bool
) -> ColumnRoles:
    """`stated` maps a purpose to the user's column for it, or to "" to leave it unread."""
    present = f"The columns are {', '.join(names) or 'none'}"
    present = present if len(present) < 200 else present[:200] + "..."
    found: dict[str, tuple[str, ...]] = {}
    for purpose, wanted in stated.items():
        similar = [name for name in names if wanted and plain_name(name) == plain_name(wanted)]
        found[purpose] = (wanted,) if wanted and wanted in names else tuple(similar)
        if wanted and not similar and purpose in ("messages", "question", "answer"):
            raise RowProblem(f"no column {wanted!r} for {key}.columns.{purpose}. {present}")
    if stated.get("question") or stated.get("answer"):
        found.setdefault("messages", ())
    if stated.get("answer"):
        found["caption"] = found["answers"] = ()

    free = [name for name in names if not any(name in taken for taken in found.values())]
    plain = {name: plain_name(name) for name in free}
    for purpose, usual in USUAL_NAMES.items():
        matches = tuple(name for alias in usual for name in free if plain[name] == alias)
        found.setdefault(purpose, matches)
    if not any(found[purpose] for purpose in ("messages", "answer", "answers", "caption")):
        found["answer"] = tuple(name for name in free if name == "prediction")  # predict's own
    further = [name for name in free if FURTHER_IMAGE.fullmatch(plain[name])]
    found["further_images"] = () if "image" in stated else tuple(further)
    if "image" in stated:
        found["image_id"] = ()
    options = [name for name in free if _OPTION.fullmatch(plain[name])]
    found["single_options"] = tuple(options) if len(options) > 1 else ()
    cautions = {
        kind: found.pop(kind, ()) + tuple(name for name in free if pattern.fullmatch(plain[name]))
        for kind, pattern in _CAUTIONS.items()
    }
    picked = [
        name for purpose in ("answer", "messages") if purpose in stated for name in found[purpose]
    ]
    roles = ColumnRoles(
        **found,
        considered=tuple(names),
        chosen=cautions["chosen"],
        cautions=tuple((name, kind) for kind, members in cautions.items() for name in members),
        trains_on_chosen=any(
            name in cautions["chosen"] or _CAUTIONS["chosen"].fullmatch(plain_name(name))
            for name in picked
        ),
        image_is_stated="image" in stated and bool(found["image"]),
        text_alone=stated.get("image") == "",
    )

    if roles.messages:
        return roles
    if not (roles.answer or roles.answers or roles.caption):
        if roles.chosen:
            raise RowProblem(PAIR_REMEDY.format(key=key))
        raise RowProblem(
            f"no messages and no answer. {present}. Name yours with {key}.columns.messages, "
            f"or with {key}.columns.question and {key}.columns.answer"
        )
    # An answer implies a question, so it would be wrong to make one up as for a caption.
    asks = roles.question or roles.input or "question" in stated or "answer" in stated
    if (roles.answer or roles.answers) and not asks and not has_prompt:
        raise RowProblem(
            f"an answer but no question. {present}. Name yours with {key}.columns.question, "
            f"or give one for all rows as {key}.prompt"
        )
    return roles
