"""One self-contained page. Its script makes the elements, so that rows' text is never markup."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from tiletune.data.rows.json_text import as_json
from tiletune.inference.evaluating.measures import score_reply
from tiletune.inference.evaluating.report.differences import marked
from tiletune.inference.evaluating.report.thumbnails import Thumbnails
from tiletune.inference.evaluating.score_tables import TextTable
from tiletune.inference.row_records import Record

_SHOWN_APART = (
    *("tile_size", "row", "turn", "images", "question", "answer", "answers", "prediction"),
    *("cut", "exact_match", "anls", "json_valid", "fields"),
)
_SHOWN_IMAGES, _LONGEST_CELL = 4, 200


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
