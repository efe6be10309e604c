"""Preference pairs. RowReader reads the chosen and the rejected side, each as an ordinary row."""

from collections import Counter
from dataclasses import replace
from typing import Any

from tiletune.data.conversation import Conversation, RowProblem, Turn
from tiletune.data.formats.cells import LIST_OR_OBJECT, as_list, is_empty, unpacked
from tiletune.data.formats.columns import Roles, Row, UnclearColumns, plain_name
from tiletune.data.formats.messages import is_chat
from tiletune.data.formats.reader import RowReader
from tiletune.data.formats.unanswered import UnansweredReader

_PURPOSES = ("chosen", "rejected", "messages", "question", "answer")


class PairReader(RowReader):
    """`turns` is the chosen side. The loss covers only what follows the sides' common prompt."""

    answer_purposes = ("chosen", "rejected")

    def check_roles(self, roles: Roles, names: tuple[str, ...]) -> None:
        super().check_roles(roles, names)
        if not roles["rejected"]:
            is_answered = roles["reply"] or roles["messages"]
            sft = ". For one answer, set train.objective=sft" if is_answered else ""
            raise UnclearColumns(f"no rejected answer, which train.objective=dpo needs{sft}")

    def answer_forms(self, cells: Any) -> Counter[str]:
        return Counter()

    def read(self, row: Row, origin: str) -> Conversation:
        cells, roles = row.cells, row.roles
        if any(plain_name(n)[:14] == "rejected_image" and not is_empty(cells[n]) for n in cells):
            raise RowProblem("the rejected side has images of its own. A pair shares its images")
        # A table gives null to the columns that only other rows have.
        has_chosen = any(cells[name] is not None for name in roles["chosen"])
        columns = row.filled("chosen" if has_chosen else "answer"), row.filled("rejected")
        for side, name in zip(self.answer_purposes, columns, strict=True):
            if isinstance(cells[name], bool) if name else roles[side]:
                raise RowProblem(f"the {side} answer is empty or is no text")
        taken = {name for purpose in _PURPOSES for name in roles[purpose]}
        rest = {purpose: tuple(n for n in roles[purpose] if n not in taken) for purpose in roles}
        sides = []
        for column in columns:
            one_side = Row(dict(cells), rest | {"classes": ()}, row.finder, row.stated, [], [])
            self._fill_side(one_side, column, row)
            sides.append(super().read(one_side, origin))
        chosen, rejected = sides
        common = _common_prompt(chosen, rejected)
        good, bad = (_unscored(side.turns[:common]) + side.turns[common:] for side in sides)
        names, read = chosen.columns + rejected.columns, chosen.read + rejected.read
        return replace(chosen, turns=good, rejected=bad, columns=names, read=read)

    def _fill_side(self, row: Row, column: str | None, pair: Row) -> None:
        """Give the row a side's turns. Without a column, the answer is the last message."""
        cells, history, question = row.cells, pair.filled("messages"), pair.filled("question")
        messages = as_list(cells[history], "the messages") if history else []
        if column is None:
            if not history:
                raise UnclearColumns("no chosen answer")
            row.roles["messages"] = (history,)
            return
        reply = unpacked(cells[column], LIST_OR_OBJECT)
        chat = next(filter(is_chat, (reply, [reply])), None)
        prompt: Any = unpacked(cells[question]) if question else None
        ignore = f"list {question!r} in {self._key}.ignore_columns"
        if chat and self._roles_in(chat[0]) != ["assistant"]:  # includes the prompt
            messages = []
            texts = (turn.text for turn in self._messages.turns(chat, []))
            if is_chat(prompt) and chat[: len(prompt)] != prompt:
                if prompt[-1] in chat:
                    cause = f"column {column!r} repeats a message of {question!r}"
                    raise RowProblem(f"{cause}. Start both alike, or {ignore}")
                messages = prompt
                row.read.append(str(question))
            elif isinstance(prompt, str) and not any(prompt.strip() in text for text in texts):
                cause = f"column {column!r} is a whole conversation that lacks the text of"
                raise RowProblem(f"{cause} {question!r}. Put it in, or {ignore}")
        elif question and history:
            cause = f"both {history!r} and {question!r} could be the prompt"
            raise RowProblem(f"{cause}. Call the earlier turns' column 'history', or {ignore}")
        elif not (history and messages):
            if not (question or self._settings.prompt or (chat and row.roles["input"])):
                raise UnclearColumns(f"column {column!r} is plain text, and there is no prompt")
            if isinstance(reply, list) and len(reply) > 1 and isinstance(reply[0], str):
                raise RowProblem(f"column {column!r} has several answers. Give each pair a row")
            asking = {name: pair.roles[name] for name in ("question", "asking") if question}
            row.roles |= asking | {"answer": (column,), "reply": (column,)}
            cells[column] = chat or cells[column]
            return
        else:
            *earlier, last = messages
            if self._roles_in(last) == ["assistant"]:  # the chosen answer, as in ms-swift
                messages, text = earlier, self._messages.turns([last], [])[0].text
                if any(cells[n] not in (None, last, [last], text) for n in pair.roles["chosen"]):
                    raise RowProblem(f"column {history!r} ends in an answer that is neither side")
            chat = chat or [{"role": "assistant", "content": self.from_text(row, column)}]
            row.read.append(history)
        cells[column], row.roles["messages"] = messages + chat, (column,)

    def _roles_in(self, message: Any) -> list[str]:
        return [turn.role for turn in self._messages.turns([message], [])]


def _common_prompt(chosen: Conversation, rejected: Conversation) -> int:
    """The number of turns that both sides start with."""
    sides = [_unscored(side.turns) for side in (chosen, rejected)]
    if sides[0] == sides[1]:
        raise RowProblem("the chosen and the rejected answer are the same")
    pairs = zip(*sides, strict=False)
    common = next((n for n, (one, other) in enumerate(pairs) if one != other), min(map(len, sides)))
    if chosen.images != rejected.images:
        raise RowProblem("the two sides show different images. A pair shares its images")
    if not all(t[common:] and t[common].supervised for t in (chosen.turns, rejected.turns)):
        cause = f"the two sides part at turn {common + 1}, which is not an answer on both"
        raise RowProblem(f"{cause}. Give them the same prompt")
    return common


def _unscored(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple(turn._replace(supervised=False) for turn in turns)


READERS = {"sft": RowReader, "dpo": PairReader, "distill": UnansweredReader}
