"""Shows a row whose columns are unclear, and suggests the data.columns keys that would read it."""

import re
import reprlib
import shlex
from collections.abc import Sequence
from typing import Any

from tiletune.data.formats.cells import is_empty
from tiletune.data.formats.columns import HINTS, Row, is_bookkeeping
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.data.formats.messages import is_chat
from tiletune.data.formats.paths import leaves

KEYS = "Suggested keys:"
_ANSWER = re.compile("|".join((*HINTS["answer"], "description")), re.IGNORECASE)
_FIELD = re.compile(rf"\..*({HINTS['question'][0]}|chosen|answer|response|assistant)", re.I)
_RATING = re.compile(r"([^.]+)\.(.+\.)?1\.(.+\.)?(rating|score|rank)", re.IGNORECASE)


def with_suggestion(cause: str, row: Row, purposes: tuple[str, ...]) -> str:
    """`purposes` are those of the answers: answer, or chosen and rejected."""
    values: dict[str, Any] = {}
    for name in row.roles["considered"] + row.roles["caption"]:
        inner = dict(leaves(row.cells[name], name, _is_value))
        # An answer's structure, such as a parsed receipt, is one value unless it holds an exchange.
        is_exchange = any(_FIELD.search(path) or is_chat(value) for path, value in inner.items())
        values |= {name: row.cells[name]} if _ANSWER.search(name) and not is_exchange else inner
    found = _guess(values, purposes, row.roles["image"])
    if rating := next(filter(None, map(_RATING.fullmatch, values)), None):
        cause = f"column {rating[1]!r} holds rated answers, from which pairs must be made"
        cause += ". If the best always comes first, positions can pick them"
        reply = _guess(values, ("answer",), ()).get("answer", "").split(".")[-1]
        found |= {purpose: f"{rating[1]}.{n}.{reply}" for n, purpose in enumerate(purposes)}
    elif row.roles["question"] and "messages" not in found:
        found.setdefault("question", row.roles["question"][0])
    found |= {p: "COLUMN" for p in purposes if p not in found and "messages" not in found}
    shown = ", ".join(f"{name!r}: {reprlib.repr(cell)}" for name, cell in row.cells.items())
    keys = (f"{row.finder.key}.columns.{name}={shlex.quote(path)}" for name, path in found.items())
    return f"{cause}. The row is {{{shown:.600}}}. {KEYS} {' '.join(keys) or 'none'}"


def _is_value(cell: Any) -> bool:
    is_flat = isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell)
    return is_flat or is_chat(cell) or looks_like_image(cell)


def _guess(values: dict[str, Any], purposes: Sequence[str], shown: Sequence[str]) -> dict[str, str]:
    firsts = {path: v[0] if v and isinstance(v, list) else v for path, v in values.items()}
    images = [path for path, value in firsts.items() if looks_like_image(value)]
    texts = [p for p in values if not (p in images or is_empty(values[p]) or is_bookkeeping(p))]
    chats = [path for path in texts if is_chat(values[path])]
    prompts = [path for path in chats if re.search("'(user|human)'", str(values[path][-1]))]
    is_unshown = images and {path.split(".")[0] for path in images}.isdisjoint(shown)
    found = {"image": images[0]} if is_unshown else {}

    def choose(purpose: str, paths: list[str]) -> None:
        if free := [path for path in paths if path not in found.values()]:
            found.setdefault(purpose, free[0])

    choose("question", prompts)
    for purpose in (*(purposes or ["answer"]), "question"):
        hinted = [p for hint in HINTS[purpose] for p in texts if re.search(hint, p.lower())]
        choose(purpose, [p for p in hinted if purpose == "question" or str(values[p])[-1] != "?"])
    choose("question", [path for path in texts if str(values[path]).endswith("?")])
    if len(purposes) < 2 and chats and not prompts:
        return {"messages": chats[0]} | {k: path for k, path in found.items() if k == "image"}
    choose("answer", texts[::-1] if "answer" in purposes else [])
    if not re.search(HINTS["answer"][-1], found.get("answer", "").lower()):  # a caption needs none
        choose("question", [path for path in texts if path == "text" or " " in str(values[path])])
    return found
