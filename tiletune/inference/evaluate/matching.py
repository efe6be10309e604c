"""Reads the replies of `eval --predictions`, and matches each to its row of the dataset."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from tiletune.config.schema import Config, DataConfig, SourceConfig
from tiletune.data.conversation import BadRow, Conversation, ImageRef, RowProblem
from tiletune.data.dataset import Dataset
from tiletune.data.files.image_file import content_of
from tiletune.data.files.pages import image_at
from tiletune.data.formats.cells import as_json, is_empty
from tiletune.data.formats.columns import USUAL_NAMES, plain_name
from tiletune.data.formats.image_finder import looks_like_image
from tiletune.data.row_file import open_table, origin_of
from tiletune.errors import UserError, count
from tiletune.inference.evaluate.scorer import Tally, Turns, answer_turns, up_to_turn
from tiletune.inference.metrics import score_reply
from tiletune.inference.records import record_of

_REPLY_FIELDS = ("row", "turn", "prediction", "cut", "looped", "confidence")
_FLAGS = {"true": True, "1": True, "false": False, "0": False, "": False}


class Line(NamedTuple):
    origin: str  # such as replies.jsonl:7
    cells: dict[str, Any]

    def text(self, name: str) -> str:
        return _text(self.cells.get(name))


class _Question(NamedTuple):
    row: int
    turn: int  # an index into the row's turns
    origin: str
    number: int  # which of the row's assistant turns it is, from 1


def match_predictions(
    path: Path, lines: list[Line], config: Config, dataset: Dataset, turns: Turns
) -> Tally:
    """Match by each line's `row`, or by order if no line has one. Refuse any mismatch."""
    tally, questions = Tally(), list[_Question]()
    for row in dataset.distinct():
        conversation = dataset[row]
        answered = answer_turns(conversation)
        scored = answered if turns == "all" else answered[-1:]
        tally.turns_left_out += len(answered) - len(scored)
        for turn in scored:
            number = sum(one.role == "assistant" for one in conversation.turns[: turn + 1])
            questions.append(_Question(row, turn, conversation.origin, number))
    match = _by_origin if any(line.text("row") for line in lines) else _by_order
    matched = match(path, lines, questions, dataset.skipped)
    for question, line in zip(questions, matched, strict=True):
        conversation = up_to_turn(dataset[question.row], question.turn)
        try:
            _check_same_row(line, conversation, dataset.cells(question.row), config.data)
            if config.checkpoint.path:  # to count the rows that it was trained on
                tally.images[question.row] = tuple(map(content_of, conversation.images))
            reply = _reply(line)
        except RowProblem as problem:
            raise BadRow(line.origin, f"{problem}.") from None
        scores = score_reply(reply["prediction"], conversation.answers)
        tally.replies[question.row, question.turn] = reply | scores
    return tally


def read_lines(path: Path) -> Iterator[Line]:
    def header_problem(names: Sequence[str]) -> str | None:
        return None if "prediction" in names else "no column is named prediction. Add a header"

    try:
        table = open_table(path, path.name, SourceConfig(str(path)), header_problem)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a file of replies.") from error
    for index, cells in enumerate(table.rows(0, len(table))):
        origin = origin_of(str(path), table, index)
        if isinstance(cells, RowProblem):
            raise BadRow(origin, f"{cells}. Repair that line.")
        if not isinstance(cells, dict) or cells.get("prediction") is None:
            raise BadRow(
                origin, 'it has no prediction. Write {"prediction": "..."}, with "" for no reply.'
            )
        yield Line(origin, cells)


def common_question(lines: Sequence[Line]) -> str | None:
    """The `question` of the lines, if all have the same one."""
    first, *others = [line.cells.get("question") for line in lines] or [None]
    return first if isinstance(first, str) and all(first == other for other in others) else None


def _by_order(
    path: Path, lines: list[Line], questions: list[_Question], skipped: int
) -> list[Line]:
    remedy = f'Give each line a "row", such as "{questions[0].origin}"'
    if skipped:
        raise UserError(
            f"{path} cannot be matched by order, since the data has "
            f"{count(skipped, 'bad row')} to skip. {remedy}."
        )
    if len(lines) != len(questions):
        raise UserError(
            f"{path} has {count(len(lines), 'line')}, and the data has "
            f"{count(len(questions), 'answer')} to score. {remedy}, or one line for each answer."
        )
    return lines


def _by_origin(
    path: Path, lines: list[Line], questions: list[_Question], skipped: int
) -> list[Line]:
    last_turns = {question.origin: str(question.number) for question in questions}
    wanted = dict.fromkeys((question.origin, str(question.number)) for question in questions)
    if len(wanted) < len(questions):
        raise UserError("Two files of data.mix have the same name. Score one dataset at a time.")
    found: dict[tuple[str, str], Line] = {}
    unknown_rows = set()
    for line in lines:
        origin = line.text("row")
        if origin not in last_turns:
            unknown_rows.add(origin)
            if origin and len(unknown_rows) <= skipped:  # `predict` also answers unlabelled rows
                continue
            raise BadRow(
                line.origin,
                f"its row is {origin!r:.200}, and the data's rows have names such as "
                f"{questions[0].origin!r}. Give the data.path that these replies answer, or "
                'remove every "row" to match by order.',
            )
        key = origin, line.text("turn") or last_turns[origin]
        if key not in wanted:
            cause = f"turn {key[1]:.20} of {origin} is not scored"
            raise BadRow(line.origin, f"{cause}. Remove the line, or give --turns all.")
        if (first := found.setdefault(key, line)) is not line:
            raise BadRow(line.origin, f"{first.origin} already answers {origin}. Keep one of them.")
    if missing := [key for key in wanted if key not in found]:
        raise UserError(
            f"{path} has no reply for {len(missing):,} of {count(len(wanted), 'answer')}, such as "
            f'turn {missing[0][1]} of {missing[0][0]}. Add them, with "" for no reply.'
        )
    return [found[key] for key in wanted]


def _check_same_row(line: Line, row: Conversation, cells: Any, data: DataConfig) -> None:
    """Compare what the line repeats of its row. Answers may differ, since labels get corrected."""
    remedy = "Give the data that these replies answer, in the same order"
    record, cells = record_of(row, cells), cells if isinstance(cells, dict) else {}
    accepted = {}
    for name, cell in cells.items():
        if plain_name(name) in USUAL_NAMES["question"] and not is_empty(cell):
            accepted[name] = [cell]
        elif name in record and (name not in row.read or looks_like_image(cell)):
            accepted[name] = [record[name], cell]
    # A question that a key supplies is the same for all rows, so it identifies none.
    if (question := row.prompt().turns[-1].text) not in (data.prompt, data.caption_prompt):
        accepted.setdefault("question", []).extend((question, record["question"]))
    for name, values in accepted.items():
        column = f"row.{name}" if f"row.{name}" in line.cells else name
        is_repeated = column in line.cells and column not in _REPLY_FIELDS
        if is_repeated and line.text(column) not in map(_text, values):
            raise RowProblem(
                f"its {name} is {line.text(column)!r:.200}, but that of {row.origin} is "
                f"{_text(values[0])!r:.200}. {remedy}"
            )
    paths, images = line.cells.get("images") or line.cells.get("image"), row.prompt().images
    if (
        isinstance(paths, str)
        and len(images) == 1
        and Path(paths).suffix.lower() in Image.registered_extensions()
    ):
        paths = [paths]
    if not (paths and isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
        return
    if len(paths) < len(images):  # a document's name stands for all its pages
        images = [image for image in images if image.page in (None, 1)]
    if len(paths) != len(images) or not all(map(_is_same_image, paths, images)):
        raise RowProblem(f"its images are not those of {row.origin}. {remedy}")


def _is_same_image(path: str, image: ImageRef) -> bool:
    """Compares the bytes if the file is on this machine, and otherwise the paths' ends."""
    named = image_at(path)
    if (named.page or 1) != (image.page or 1):
        return False
    path, named = str(named.source), named._replace(page=image.page)
    if os.path.isabs(path) and os.path.isfile(path):
        return path == image.source or content_of(named) == content_of(image)
    if not isinstance(image.source, str):  # an embedded image has no name to compare
        return True
    ends = (
        zip(Path(path).parts[::-1], Path(own).parts[::-1], strict=False)
        for own in (image.name, image.source)
    )
    return any(all(theirs == ours for theirs, ours in pairs) for pairs in ends)


def _reply(line: Line) -> dict[str, Any]:
    flags = {}
    for name in ("cut", "looped"):
        if (word := line.text(name).lower()) not in _FLAGS:
            raise RowProblem(f"{name} is {word!r:.60}. Use true or false")
        flags[name] = _FLAGS[word]
    try:
        confidence = float(text) if (text := line.text("confidence")) else None
    except ValueError:
        confidence = math.nan
    if confidence is not None and not 0 <= confidence <= 1:
        raise RowProblem(f"confidence is {text!r:.60}. Use a probability from 0 to 1, or null")
    prediction = line.cells["prediction"]
    return {
        "prediction": str(prediction) if isinstance(prediction, str) else as_json(prediction),
        "cut": flags["cut"] or flags["looped"],
        "looped": flags["looped"],
        "confidence": confidence,
    }


def _text(cell: Any) -> str:
    if is_empty(cell):
        return ""
    return cell.strip() if isinstance(cell, str) else as_json(cell)
