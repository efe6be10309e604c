"""Reads rows for prediction, which need no answer."""

from typing import Any

from tiletune.data.conversation import Turn
from tiletune.data.formats.columns import Roles, Row, UnclearColumns, is_bookkeeping, plain_name
from tiletune.data.formats.plain_text import QUESTION_NAME
from tiletune.data.formats.reader import RowReader, Settings

# A dummy answer, so that a row passes the same checks as a training row.
NO_ANSWER = "\u2026"
_SHOWN = ("image", "image_id", "more_images", "messages", "asking", "history")


class UnansweredReader(RowReader):
    """A row's question is `prompt()` of its conversation."""

    needs_answers = False
    answer_purposes = ()

    def __init__(self, settings: Settings) -> None:
        # The training run's config may name an answer column that these rows lack.
        columns = dict(settings.columns)
        ignored = settings.ignored | ({plain_name(columns.pop("answer", ""))} - {""})
        super().__init__(settings._replace(columns=columns, ignored=ignored))

    def assign_roles(self, names: tuple[str, ...]) -> Roles:
        # A row without an answer is read like a captioned image, with data.prompt as its question.
        roles = super().assign_roles(names)
        answers = roles["reply"] + roles["caption"]
        return roles | {
            "answer": tuple(name for name in roles["answer"] if name != "prediction"),
            "reply": (NO_ANSWER,),
            "considered": tuple(name for name in roles["considered"] if name not in answers),
            "cautions": roles["video"] + roles["audio"],
        }

    def check_roles(self, roles: Roles, names: tuple[str, ...]) -> None:
        super().check_roles(roles, names)
        if not any(roles[purpose] for purpose in _SHOWN):
            raise UnclearColumns("no image and no question")

    def _answer(self, row: Row) -> tuple[Any, tuple[str, ...]]:
        """Keep the row's own text answer, since it decides whether options are shown."""
        is_asked = row.roles["asking"] or self._settings.prompt
        for name in () if is_asked else row.roles["beside_caption"]:
            if plain_name(name) == "text":
                self.check_caption(row, name)  # it may be the question
            elif QUESTION_NAME.search(name) and not is_bookkeeping(name):
                raise UnclearColumns(f"column {name!r} may be the question")
        own = (row.cells[name] for name in row.roles["answer"])
        return next((a for a in own if isinstance(a, str) and a.strip()), NO_ANSWER), ()

    def _turns(self, row: Row) -> tuple[list[Turn], tuple[str, ...]]:
        turns, _ = super()._turns(row)
        own = turns.pop() if turns and turns[-1].role == "assistant" else None
        if own is None or not (own.text.strip() or own.tool_use):
            own = Turn("assistant", (NO_ANSWER,))
        return [*turns, own._replace(supervised=True)], ()

    def _with_options(self, row: Row, turns: list[Turn]) -> list[Turn]:
        last = Turn("assistant", ("A",), True) if turns[-1].text == NO_ANSWER else turns[-1]
        return [*super()._with_options(row, [*turns[:-1], last])[:-1], turns[-1]]
