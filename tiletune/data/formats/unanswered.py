"""Reads rows for prediction, which need no answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiletune.data.conversation import RowProblem, Turn
from tiletune.data.formats.columns import USUAL_NAMES, ColumnRoles, plain_name
from tiletune.data.formats.reader import RowReader, Settings, _Row, _with_options

# A dummy answer, so that a row passes the same checks as a training row.
NO_ANSWER = "\u2026"


class UnansweredReader(RowReader):
    """A row's question is `prompt()` of its conversation."""

    needs_answers = False
    detects_list_answers = False

    def __init__(self, settings: Settings) -> None:
        # The training run's config may name an answer column that these rows lack.
        columns = dict(settings.columns)
        ignored = settings.ignored | {plain_name(columns.pop("answer", ""))}
        super().__init__(settings._replace(columns=columns, ignored=ignored))

    def header_problem(self, names: Sequence[str]) -> str | None:
        try:
            roles = self._roles_of(tuple(names))
        except RowProblem as problem:
            return str(problem)
        images = roles.image or roles.image_id or roles.further_images
        if images or roles.messages or roles.question or roles.input:
            return None
        return (
            f"no image and no question among {', '.join(names):.200}. Name yours with "
            f"{self._key}.columns.image or {self._key}.columns.question"
        )

    def assign_roles(self, names: tuple[str, ...]) -> ColumnRoles:
        # A row without an answer is read like a captioned image, with data.prompt as its question.
        answering = {*USUAL_NAMES["answer"], *USUAL_NAMES["answers"]} - self._settings.ignored
        has_answer = not answering.isdisjoint(map(plain_name, names))
        roles = super().assign_roles(names if has_answer else (*names, "caption"))
        answers = {*roles.answer, *roles.answers, *roles.caption}
        return replace(
            roles,
            considered=tuple(name for name in roles.considered if name not in answers),
            cautions=tuple(pair for pair in roles.cautions if pair[1] in ("video", "audio")),
            caption=roles.caption or ("caption",),
        )

    def _answer(self, row: _Row) -> tuple[Any, tuple[str, ...]]:
        """Keep the row's own text answer, since it decides whether options are shown."""
        own = (row.cells[name] for name in row.roles.answer)
        return next((a for a in own if isinstance(a, str) and a.strip()), NO_ANSWER), ()

    def _turns(self, row: _Row) -> tuple[list[Turn], tuple[str, ...]]:
        turns, _ = super()._turns(row)
        own = turns.pop() if turns and turns[-1].role == "assistant" else None
        if own is None or not (own.text.strip() or own.tool_use):
            own = Turn("assistant", (NO_ANSWER,))
        if own.text == NO_ANSWER and (row.roles.options or row.roles.single_options):
            turns = _with_options(row, [*turns, Turn("assistant", ("A",), True)])[:-1]
        return [*turns, own._replace(supervised=True)], ()
