"""Preference pairs. Chosen and rejected are each rewritten as an ordinary row for RowReader."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiletune.data.conversation import Conversation, RowProblem, Turn
from tiletune.data.formats.cells import LIST_OR_OBJECT, as_list, is_empty, unpacked
from tiletune.data.formats.columns import SIDE_NAMES, USUAL_NAMES, plain_name
from tiletune.data.formats.messages import is_chat
from tiletune.data.formats.reader import RowReader, Settings

Cells = dict[str, Any]

_PURPOSES = ("chosen", "rejected", "messages", "question", "answer")


class PairReader(RowReader):
    """`turns` is the chosen side. The loss covers only what follows the sides' common prompt."""

    detects_list_answers = False

    def __init__(self, settings: Settings) -> None:
        self._named = settings.columns
        # Each side reaches RowReader under the usual column names, whatever the user's are.
        others = {key: name for key, name in self._named.items() if key not in _PURPOSES}
        super().__init__(settings._replace(columns=others))

    def header_problem(self, names: Sequence[str]) -> str | None:
        return None if self._columns(names, "rejected") else self._no_pair(names)

    def conversation(self, cells: Any, origin: str) -> Conversation:
        if not isinstance(cells, dict) or not (rejected_column := self._filled(cells, "rejected")):
            raise RowProblem(self._no_pair(list(cells) if isinstance(cells, dict) else []))
        if any(
            plain_name(n).startswith("rejected_image") and not is_empty(cells[n]) for n in cells
        ):
            raise RowProblem("the rejected side has images of its own. A pair shares its images")
        taken = {name for purpose in _PURPOSES for name in self._columns(cells, purpose)}
        rest = {name: cell for name, cell in cells.items() if name not in taken}
        chosen_column = self._filled(cells, "chosen") or self._filled(cells, "answer")
        sources, sides = [rejected_column], []
        for column in (chosen_column, rejected_column):
            own, read = self._side(cells, column)
            sides.append(super().conversation(rest | own, origin))
            sources += read
        chosen, rejected = sides
        common = _common_prompt(chosen, rejected)
        fields = (name for name in chosen.columns if name not in (*rest, *_PURPOSES))  # of messages
        return replace(
            chosen,
            turns=_mask_prompt(common, chosen.turns),
            rejected=_mask_prompt(common, rejected.turns),
            columns=(*cells, *fields),
            read=(*(name for name in chosen.read if name in rest), *sources),
        )

    def _side(self, cells: Cells, column: str | None) -> tuple[Cells, list[str]]:
        """One side as an ordinary row, and the columns it was made from.

        With `column` None, the side's answer is the last of the row's messages.
        """
        history, question = self._filled(cells, "messages"), self._filled(cells, "question")
        messages = as_list(cells[history], "the messages") if history else []
        if column is None:
            if not history:
                raise RowProblem(
                    f"no chosen answer. Name its column with {self._key}.columns.chosen"
                )
            return {"messages": messages}, [history]
        reply = unpacked(cells[column], LIST_OR_OBJECT)
        chat = next(filter(is_chat, (reply, [reply])), None)
        prompt: Any = unpacked(cells[question]) if question else None
        if chat and self._roles_in(chat[0]) != ["assistant"]:  # includes the prompt
            if is_chat(prompt) and chat[: len(prompt)] != prompt:
                if prompt[-1] in chat:
                    raise RowProblem(
                        f"column {column!r} repeats a message of {question!r}, and does not start "
                        f"as it does. List {question!r} in {self._key}.ignore_columns"
                    )
                return {"messages": prompt + chat}, [column, str(question)]
            texts = (turn.text for turn in self._messages.turns(chat, []))
            if isinstance(prompt, str) and not any(prompt.strip() in text for text in texts):
                raise RowProblem(
                    f"column {column!r} is a whole conversation that lacks the text of "
                    f"{question!r}. Put it in, or list that column in {self._key}.ignore_columns"
                )
            return {"messages": chat}, [column]
        if question and history:
            raise RowProblem(
                f"both {history!r} and {question!r} could be the prompt. List one in "
                f"{self._key}.ignore_columns, or call the earlier turns' column 'history'"
            )
        if not (history and messages):
            if not (question or chat or self._settings.prompt):
                raise RowProblem(
                    f"column {column!r} is plain text, and there is no prompt beside it. Move what "
                    "both sides start with to a column 'prompt', or set data.prompt"
                )
            is_several = isinstance(reply, list) and len(reply) > 1 and isinstance(reply[0], str)
            if is_several and not chat:
                raise RowProblem(f"column {column!r} has several answers. Give each pair a row")
            asked = {"question": cells[question]} if question else {}
            read = [column, question] if question else [column]
            return asked | {"answer": chat or cells[column]}, read
        if self._roles_in(messages[-1]) == ["assistant"]:  # the chosen answer, as in ms-swift
            *messages, last = messages
            if chosen := self._filled(cells, "chosen"):
                text = self._messages.turns([last], [])[0].text
                if cells[chosen] not in (last, [last], text):
                    raise RowProblem(
                        f"column {history!r} ends in an answer that is neither side. "
                        "End it with the question"
                    )
        chat = chat or [{"role": "assistant", "content": cells[column]}]
        return {"messages": messages + chat}, [column, history]

    def _roles_in(self, message: Any) -> list[str]:
        return [turn.role for turn in self._messages.turns([message], [])]

    def _columns(self, names: Sequence[str] | Cells, purpose: str) -> list[str]:
        plain = {name: plain_name(name) for name in names}
        if purpose in self._settings.applicable(self._named, names):
            return [name for name in names if plain[name] == plain_name(self._named[purpose])]
        taken = self._settings.ignored | set(map(plain_name, self._named.values()))
        free = (name for name in names if plain[name] not in taken)
        if purpose in SIDE_NAMES:
            return [name for name in free if SIDE_NAMES[purpose].fullmatch(plain[name])]
        return [name for name in free if plain[name] in USUAL_NAMES[purpose]]

    def _filled(self, cells: Cells, purpose: str) -> str | None:
        columns = self._columns(cells, purpose)
        names = [n for n in columns if not is_empty(cells[n]) and not isinstance(cells[n], bool)]
        for other in names[1:]:
            if cells[other] != cells[names[0]]:
                raise RowProblem(
                    f"both {names[0]!r} and {other!r} could be the {purpose} column. "
                    f"Choose with {self._key}.columns.{purpose}"
                )
        if purpose == "chosen" and columns and not names:
            # A table gives null to the columns that only other rows have.
            is_absent = all(cells[name] is None for name in columns)
            if not (is_absent and self._filled(cells, "answer")):
                raise RowProblem("the chosen answer is empty or is no text")
        return next(iter(names), None)

    def _no_pair(self, names: Sequence[str]) -> str:
        if self._columns(names, "rejected"):
            return "the rejected answer is empty or is no text"
        return (
            "no rejected answer, which train.objective=dpo needs. Name its column with "
            f"{self._key}.columns.rejected or, for rows with one answer, set train.objective=sft"
        )


def _common_prompt(chosen: Conversation, rejected: Conversation) -> int:
    """The number of turns that both sides start with."""
    sides = [[t._replace(supervised=False) for t in side.turns] for side in (chosen, rejected)]
    if sides[0] == sides[1]:
        raise RowProblem("the chosen and the rejected answer are the same")
    pairs = zip(*sides, strict=False)
    common = next((n for n, (one, other) in enumerate(pairs) if one != other), min(map(len, sides)))
    if chosen.images != rejected.images:
        raise RowProblem("the two sides show different images. A pair shares its images")
    for side in (chosen, rejected):
        if not any(turn.supervised for turn in side.turns[common : common + 1]):
            raise RowProblem(
                f"the two sides part at turn {common + 1}, which is not an answer on both. "
                "Give them the same prompt"
            )
    return common


def _mask_prompt(common: int, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return (*(turn._replace(supervised=False) for turn in turns[:common]), *turns[common:])


READERS = {"sft": RowReader, "dpo": PairReader}
