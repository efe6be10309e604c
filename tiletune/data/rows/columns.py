"""Which column of a row serves which purpose."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tiletune.data.rows.conversation import RowProblem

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
}
_FURTHER_IMAGE = re.compile(r"image_?\d+|.+_file_names?")


@dataclass(frozen=True)
class ColumnRoles:
    """The row's own names for each purpose, the likeliest first."""

    messages: tuple[str, ...]
    image: tuple[str, ...]
    question: tuple[str, ...]
    input: tuple[str, ...]  # Alpaca's second half of the question
    answer: tuple[str, ...]
    answers: tuple[str, ...]
    caption: tuple[str, ...]
    system: tuple[str, ...]
    history: tuple[str, ...]
    further_images: tuple[str, ...]  # image_1, image_2: all are read
    unused: tuple[str, ...]


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def assign_columns(names: Sequence[str], stated: Mapping[str, str], key: str) -> ColumnRoles:
    """`stated` maps a purpose to its column, or to nothing if the purpose is to go unread."""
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
    further = [name for name in free if _FURTHER_IMAGE.fullmatch(plain[name])]
    found["further_images"] = () if "image" in stated else tuple(further)
    used = {name for taken in found.values() for name in taken}
    roles = ColumnRoles(**found, unused=tuple(name for name in names if name not in used))

    if roles.messages:
        return roles
    if not (roles.answer or roles.answers or roles.caption):
        raise RowProblem(
            f"no messages and no answer. {present}. Name yours with {key}.columns.messages, "
            f"or with {key}.columns.question and {key}.columns.answer"
        )
    # An answer implies a question, so it would be wrong to make one up as for a caption.
    asks = roles.question or roles.input or "question" in stated or "answer" in stated
    if (roles.answer or roles.answers) and not asks:
        raise RowProblem(
            f"an answer but no question. {present}. Name yours with {key}.columns.question, "
            f"or set {key}.columns.question='' to ask {key}.caption_prompt"
        )
    return roles
