"""report.html: one self-contained page. Its script builds the elements, so text is never markup."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from rapidfuzz.distance import Indel

from tiletune.data.conversation import ImageRef, RowProblem
from tiletune.data.formats.cells import as_json
from tiletune.data.images import decode
from tiletune.data.workers import spare_cores
from tiletune.distributed.heartbeat import heartbeat
from tiletune.inference.evaluate.results import TextTable
from tiletune.inference.metrics import score_reply, words_of
from tiletune.inference.records import Record

_SHOWN_APART = (
    *("tile_size", "row", "turn", "images", "question", "answer", "answers", "prediction"),
    *("cut", "exact_match", "anls", "json_valid", "fields"),
)
_SHOWN_IMAGES, _LONGEST_CELL = 4, 200
# The worst rows are the ones that people study. Were all that large, 10,000 would take 300 MB.
_LEGIBLE_IMAGES, _LEGIBLE_SIDE, _SMALL_SIDE = 300, 640, 112


class Page:
    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._thumbnails = Thumbnails()

    def add(self, records: Sequence[Record], groups: Sequence[str | None]) -> None:
        self._rows += map(_row, records, groups)
        self._rows.sort(key=lambda row: (row["exact"], row["anls"]))

    def html(
        self,
        settings: Mapping[str, Any],
        tables: Sequence[TextTable],
        notices: Sequence[str],
        group_by: str | None,
    ) -> str:
        paths = [path for row in self._rows for path in row["images"][:_SHOWN_IMAGES]]
        content = {
            "model": settings["model"],
            "data": ", split ".join(filter(None, map(settings.get, ("data.path", "data.split")))),
            "tables": [table._asdict() for table in tables],
            "notices": notices,
            "groupBy": group_by,
            "shownImages": _SHOWN_IMAGES,
            "rows": self._rows,
            "thumbnails": self._thumbnails.of(paths),
        }
        page = (files(__package__) / "page.html").read_text(encoding="utf-8")
        # Within a script element, only "<" can end it or open a comment.
        return page.replace("{{content}}", json.dumps(content).replace("<", "\\u003c"))


def _row(record: Record, group: str | None) -> dict[str, Any]:
    reply, answers = record["prediction"], record["answers"]
    closest = max(answers, key=lambda answer: _closeness(reply, answer))
    is_exact = bool(record["exact_match"])
    answer_pieces, reply_pieces = ([closest], [reply]) if is_exact else marked(closest, reply)
    fields = record["fields"] if "json_valid" in record else {}
    return {
        "origin": record["row"] + f", turn {record['turn']}" * (record["turn"] > 1),
        "size": record["tile_size"],
        "group": group,
        "exact": is_exact,
        "anls": record["anls"],
        "invalid": record.get("json_valid") is False,
        "wrongFields": [name for name, score in fields.items() if not score["exact_match"]],
        "images": record["images"],
        "question": _question_text(record["question"]),
        "answer": answer_pieces,
        "otherAnswers": [answer for answer in answers if answer != closest],
        "reply": reply_pieces,
        "columns": [
            f"{name}: {cell if isinstance(cell, str) else as_json(cell)}"[:_LONGEST_CELL]
            for name, cell in record.items()
            if name not in _SHOWN_APART
        ],
    }


def _closeness(reply: str, answer: str) -> tuple[float, float]:
    score = score_reply(reply, [answer])
    return score["exact_match"], score["anls"]


def _question_text(question: str | list[dict[str, Any]]) -> str:
    if isinstance(question, str):
        return question
    return "\n".join(
        f"{turn['role']}: " + "".join(part.get("text", "[image]") for part in turn["content"])
        for turn in question
    )


def marked(first: str, second: str) -> tuple[list[str], list[str]]:
    """Each text in pieces, of which the 2nd, 4th and so on are those that the other lacks."""
    words = words_of(first), words_of(second)
    cuts: tuple[list[int], list[int]] = [0], [0]
    for block in Indel.opcodes(*([word.text for word in own] for own in words)):
        spans = slice(block.src_start, block.src_end), slice(block.dest_start, block.dest_end)
        for own, source, span in zip(cuts, words, spans, strict=True):
            if block.tag != "equal" and (lacking := source[span]):
                own += lacking[0].start, lacking[-1].stop
    return _pieces(first, cuts[0]), _pieces(second, cuts[1])


def _pieces(text: str, cuts: list[int]) -> list[str]:
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True)]


class Thumbnails:
    def __init__(self) -> None:
        self._made: dict[tuple[str, int], str] = {}

    def of(self, paths: Sequence[str]) -> dict[str, str]:
        """A data URI for each, given the worst row's first. Empty for an image that has gone."""
        wanted = [
            (path, _LEGIBLE_SIDE if place < _LEGIBLE_IMAGES else _SMALL_SIDE)
            for place, path in enumerate(dict.fromkeys(paths))
        ]
        new = [key for key in wanted if key not in self._made]
        with ThreadPoolExecutor(max(spare_cores(), 1)) as pool:
            self._made.update(zip(new, pool.map(lambda key: _data_uri(*key), new), strict=True))
        return {path: self._made[path, side] for path, side in wanted}


def _data_uri(path: str, side: int) -> str:
    heartbeat()
    try:
        image = decode(ImageRef(path, path))
    except RowProblem:
        return ""
    image.thumbnail((side, side))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=70, optimize=True, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
