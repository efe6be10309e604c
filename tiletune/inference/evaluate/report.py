"""report.html: one self-contained page. Its script builds the elements, so text is never markup."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from rapidfuzz.distance import Levenshtein

from checkpoint.spec import Resolution
from tiletune.data.formats.cells import as_json
from tiletune.data.processor import Processor
from tiletune.inference.evaluate.confidence import confidence_curve
from tiletune.inference.evaluate.pictures import Pictures
from tiletune.inference.evaluate.results import TextTable, score_texts
from tiletune.inference.metrics import MEASURES, score_reply
from tiletune.inference.records import Record

# The page has a place for each of these fields. It lists all others as the row's columns.
_SHOWN_APART = (
    *Resolution._fields,
    *("row", "turn", "images", "question", "answer", "answers", "prediction"),
    *("cut", "looped", "confidence", *MEASURES, "edits", "json_valid", "fields"),
)
_SHOWN_IMAGES, _LONGEST_CELL = 4, 200


class Page:
    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._curves: list[dict[str, Any]] = []
        self._pictures = Pictures()

    def add(
        self,
        records: Sequence[Record],
        groups: Sequence[str | None],
        processor: Processor | None = None,
        custom: Sequence[str] = (),
    ) -> None:
        """Add the replies at one resolution. `custom` names their scores by a user's function."""
        size = _size_text(records[0])
        self._rows += (_row(*pair, custom) for pair in zip(records, groups, strict=True))
        self._rows.sort(key=lambda row: (row["exact"], row["anls"], -row["cer"]))
        if curve := confidence_curve(records):
            self._curves.append({"size": size, "replies": len(records), "points": curve})
        if processor:
            self._pictures.processors[size] = processor

    def html(
        self,
        settings: Mapping[str, Any],
        tables: Sequence[TextTable],
        notices: Sequence[str],
        group_by: str | None,
    ) -> str:
        shown = [(p, row["size"]) for row in self._rows for p in row["images"][:_SHOWN_IMAGES]]
        content = {
            "model": settings["model"],
            "data": ", split ".join(filter(None, map(settings.get, ("data.path", "data.split")))),
            "tables": [table._asdict() for table in tables],
            "notices": notices,
            "curves": self._curves,
            "groupBy": group_by,
            "shownImages": _SHOWN_IMAGES,
            "rows": self._rows,
            "thumbnails": self._pictures.thumbnails([path for path, _ in shown]),
            "tiles": self._pictures.tiles(shown),
        }
        page = (files(__package__) / "page.html").read_text(encoding="utf-8")
        # Within a script element, only "<" can end it or open a comment.
        return page.replace("{{content}}", json.dumps(content).replace("<", "\\u003c"))


def _size_text(record: Record) -> str:
    size = Resolution.among(record)
    return str(size) if size.value else ""


def _row(record: Record, group: str | None, custom: Sequence[str]) -> dict[str, Any]:
    reply, answers = record["prediction"], record["answers"]
    closest = max(answers, key=lambda answer: _closeness(reply, answer))
    is_exact, is_json = bool(record["exact_match"]), "json_valid" in record
    # A right JSON reply may order and space its keys in any way.
    pieces = ([closest], [reply]) if is_exact and is_json else marked(closest, reply)
    fields = record["fields"] if is_json else {}
    origin = record["row"] if record["turn"] == 1 else f"{record['row']}, turn {record['turn']}"
    return {
        "origin": origin,
        "size": _size_text(record),
        "group": group,
        "exact": is_exact,
        "anls": record["anls"],
        "cer": record["cer"],
        "scores": score_texts({name: record[name] for name in ("anls", "cer", "wer", *custom)}),
        "confidence": record.get("confidence"),
        "ending": "Looped" if record.get("looped") else "Cut" if record.get("cut") else None,
        "invalid": record.get("json_valid") is False,
        "wrongFields": [name for name, score in fields.items() if not score["exact_match"]],
        "images": record["images"],
        "question": _question_text(record["question"]),
        "answer": pieces[0],
        "otherAnswers": [answer for answer in answers if answer != closest],
        "reply": pieces[1],
        "columns": [
            f"{name}: {cell if isinstance(cell, str) else as_json(cell)}"[:_LONGEST_CELL]
            for name, cell in record.items()
            if name not in (*_SHOWN_APART, *custom)
        ],
    }


def _closeness(reply: str, answer: str) -> tuple[float, float, float]:
    score = score_reply(reply, [answer])
    return score["exact_match"], score["anls"], -score["cer"]


def _question_text(question: str | list[dict[str, Any]]) -> str:
    if isinstance(question, str):
        return question
    return "\n".join(
        f"{turn['role']}: " + "".join(part.get("text", "[image]") for part in turn["content"])
        for turn in question
    )


def marked(first: str, second: str) -> tuple[list[str], list[str]]:
    """Split each text into pieces. Those at odd indices are the characters that differ.

    Outer spaces are left out, since no score counts them.
    """
    texts = _characters(first.strip()), _characters(second.strip())
    pieces = [""], [""]
    for block in Levenshtein.opcodes(*texts):
        spans = slice(block.src_start, block.src_end), slice(block.dest_start, block.dest_end)
        for own, text, span in zip(pieces, texts, spans, strict=True):
            if piece := "".join(text[span]):
                is_in_mark = len(own) % 2 == 0
                if is_in_mark == (block.tag == "equal"):
                    own.append("")
                own[-1] += piece
    return pieces


def _characters(text: str) -> list[str]:
    """A combining mark, such as an accent, stays with its letter, or it could not be drawn."""
    characters: list[str] = []
    for character in text:
        if characters and unicodedata.category(character).startswith("M"):
            characters[-1] += character
        else:
            characters.append(character)
    return characters
