"""A conversation as the text that the checkpoint's template makes of it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from checkpoint.assets.bundle import Assets
from tiletune.data.rows.conversation import RowProblem, Turn
from tiletune.errors import UserError

Span = tuple[int, int]


@dataclass(frozen=True)
class ChatConventions:
    """What a family's checkpoints take for granted."""

    image_token: str
    # Fine-tuning teaches even a base model to stop at the end of a turn.
    stop_tokens: tuple[str, ...]
    template: str | None = None  # for a checkpoint that has none
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # likewise
    has_one_bos: bool = False  # however many the template writes
    answer: re.Pattern[str] | None = None  # finds answers in the usual template's text


class ChatTemplate:
    def __init__(self, assets: Assets, conventions: ChatConventions, date: str) -> None:
        source: Any = assets.chat_template()
        if isinstance(source, list):  # tokenizer_config.json may hold several, by name
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not (source := source or conventions.template):
            raise UserError(
                f"{assets.origin} has no chat template. "
                "Copy chat_template.json there from the model's Instruct release."
            )
        self._source: str = source
        self._conventions = conventions
        self._date = date
        stated = assets.settings("special_tokens_map.json") | assets.settings(
            "tokenizer_config.json"
        )
        self._tokens = dict(conventions.named_tokens) | {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in stated.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.bos: str = self._tokens.get("bos_token", "")
        try:
            _compile(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template in {assets.origin} is broken at line {error.lineno}: "
                f"{error.message} Repair it, or copy the one from the model's release."
            ) from error
        # A template that only loops over parts would silently lose content given as a string.
        self._takes_strings = True
        try:
            self._takes_strings = "<probe>" in self.render([Turn("user", ("<probe>",))], True)
        except RowProblem:
            self._takes_strings = False

    def render(self, turns: Sequence[Turn], generation_prompt: bool) -> str:
        try:
            text = _compile(self._source).render(
                messages=[{"role": turn.role, "content": self._content(turn)} for turn in turns],
                add_generation_prompt=generation_prompt,
                date_string=self._date,
                strftime_now=self._format_date,
                tools=None,
                documents=None,
                **self._tokens,
            )
        except Exception as error:  # a template is a program, and can raise anything
            has_system = any(turn.role == "system" for turn in turns)
            remedy = " Move the system prompt into the first user turn" * has_system
            raise RowProblem(
                f'the checkpoint\'s chat template refuses it: "{error}"{remedy}'
            ) from None
        return self.bos + text.replace(self.bos, "") if self._conventions.has_one_bos else text

    def answer_spans(self, turns: Sequence[Turn], text: str) -> list[Span]:
        """Where each assistant turn's text and end-of-turn token stand in the rendered text."""
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        usual = self._conventions.answer
        spans = [match.span(1) for match in usual.finditer(text)] if usual else []
        if len(spans) == len(answers):
            return spans
        # Otherwise an answer is whatever it adds to its own prompt.
        spans = []
        for index in answers:
            before, after = self.render(turns[:index], True), self.render(turns[: index + 1], False)
            if not (text.startswith(after) and after.startswith(before) and after != before):
                raise RowProblem(
                    "the checkpoint's chat template does not write an answer after its prompt, so "
                    "there is nothing to train on. Use the template of the model's release"
                )
            spans.append((len(before), len(after)))
        return spans

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        if self._takes_strings and all(isinstance(part, str) for part in turn.parts):
            return turn.text
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts
        ]

    def _format_date(self, format: str) -> str:
        return datetime.strptime(self._date, "%d %b %Y").strftime(format)


class _GenerationTag(Extension):
    """Lets through the {% generation %} blocks with which some templates mark answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.globals["raise_exception"] = _refuse
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    return environment.from_string(source)


def today() -> str:
    return date.today().strftime("%d %b %Y")
