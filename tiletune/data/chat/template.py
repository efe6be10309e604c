"""Renders a conversation with the checkpoint's Jinja chat template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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
from tiletune.data.conversation import RowProblem, Turn
from tiletune.errors import UserError

Span = tuple[int, int]

EXCHANGE = (Turn("user", ("?",)), Turn("assistant", ("!",), supervised=True))
_DEFINITIONS = "tool definitions"
_REMEDY = "Give another as data.chat_template"


@dataclass(frozen=True)
class ChatConventions:
    """The chat format that a family's checkpoints assume."""

    image_token: str
    # Fine-tuning teaches even a base model to stop at the end of a turn.
    stop_tokens: tuple[str, ...]
    template: str | None = None  # for a checkpoint that has none
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # defaults for bos_token etc.
    # Use `template` also if the checkpoint's differs only by a space in place of stop_tokens[0].
    mends_endings: bool = False
    has_one_bos: bool = False  # keep exactly one BOS, however many the template writes
    answer: re.Pattern[str] | None = None  # finds answers in the usual template's text
    named_templates: Mapping[str, str] = field(default_factory=dict)  # for data.chat_template
    reserved: re.Pattern[str] | None = None  # more special tokens that a message must not produce
    # What the template writes for an image, and what the processor makes of that before tokenizing.
    image_markup: tuple[str, str] | None = None


class ChatTemplate:
    def __init__(self, assets: Assets, conventions: ChatConventions, date: str) -> None:
        source: Any = assets.chat_template()
        if isinstance(source, list):  # tokenizer_config.json may hold several, by name
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not (source := source or conventions.template):
            raise UserError(
                f"{assets.origin} has no chat template. Give one as data.chat_template, or "
                "copy chat_template.json there from the model's Instruct release."
            )
        self.source: str = source
        self._conventions = conventions
        self._date = date
        stated = assets.settings("special_tokens_map.json")
        stated |= assets.settings("tokenizer_config.json")
        self._tokens = dict(conventions.named_tokens) | {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in stated.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.bos: str = self._tokens.get("bos_token", "")
        if fault := syntax_fault(self.source):
            raise UserError(f"The chat template in {assets.origin} {fault} {_REMEDY}.")
        # A template that only loops over parts would silently lose content given as a string.
        self._takes_strings = True
        try:
            self._takes_strings = "<probe>" in self.render([Turn("user", ("<probe>",))], True)
        except RowProblem:
            self._takes_strings = False

        self._plain_chat = " ".join(self._tokens.values()) + self._rendered_example()

    def is_structural(self, token: str) -> bool:
        """Whether typing this special token into a message could forge a turn or an image."""
        conventions = self._conventions
        return (
            token in self._plain_chat
            or token in (conventions.image_token, *conventions.stop_tokens)
            or bool(conventions.reserved and conventions.reserved.fullmatch(token))
        )

    def _rendered_example(self) -> str:
        for turns in ([Turn("system", (".",)), *EXCHANGE], EXCHANGE):
            with suppress(RowProblem):
                return self.render(turns, generation_prompt=True)
        return self.source

    def check_nothing_is_lost(self, turns: Sequence[Turn], tools: str) -> None:
        """Refuse a template that silently drops content, such as tool calls that it does not know.

        Each piece of content is replaced by a unique mark, which must appear in the rendered text.
        """
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"mark{len(marks)}x"] = what
            return text

        marked = []
        for turn in turns:
            more = json.loads(turn.tool_use or "{}")
            for call in more.get("tool_calls", ()):
                call["function"] = {
                    "name": mark("tool calls"),
                    "arguments": {"x": mark("tool calls")},
                }
            what = "text beside a tool call" if "tool_calls" in more else f"{turn.role} turns"
            if "content" in more:
                more["content"] = {"x": mark(what)}
                turn = turn._replace(parts=())
            parts = tuple(mark(what) if isinstance(p, str) and p.strip() else p for p in turn.parts)
            marked.append(turn._replace(parts=parts, tool_use=json.dumps(more)))
        definitions = json.loads(tools or "[]")
        for tool in filter(lambda tool: isinstance(tool, dict), definitions):
            function = tool.get("function")
            (function if isinstance(function, dict) else tool)["name"] = mark(_DEFINITIONS)
        text = self.render(marked, False, json.dumps(definitions) if tools else "").lower()
        written = set(re.findall("mark[0-9]+x", text))
        if lost := dict.fromkeys(what for name, what in marks.items() if name not in written):
            problem = f"the chat template leaves out {' and '.join(lost)}. {_REMEDY}"
            if _DEFINITIONS in lost:
                problem += ", or list the tools' column in data.ignore_columns"
            raise RowProblem(problem)

    def render(self, turns: Sequence[Turn], generation_prompt: bool, tools: str = "") -> str:
        try:
            text = _compile(self.source).render(
                messages=[self._message(turn) for turn in turns],
                add_generation_prompt=generation_prompt,
                date_string=self._date,
                strftime_now=self._format_date,
                tools=json.loads(tools) if tools else None,
                documents=None,
                **self._tokens,
            )
        except Exception as error:  # a template is a program, and can raise anything
            remedy = _REMEDY
            if any(turn.role == "system" for turn in turns):
                remedy += ", or move the system prompt into the first user turn"
            raise RowProblem(f'the chat template refuses it: "{error}" {remedy}') from None
        if markup := self._conventions.image_markup:
            text = text.replace(*markup)
        return self.bos + text.replace(self.bos, "") if self._conventions.has_one_bos else text

    def trained_spans(self, turns: Sequence[Turn], text: str, tools: str) -> Iterator[Span]:
        """The character span in `text` of each supervised turn, with its end-of-turn token."""
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        usual = self._conventions.answer
        spans = [match.span(1) for match in usual.finditer(text)] if usual else []
        for number, index in enumerate(answers):
            if turns[index].supervised:
                found = len(spans) == len(answers)
                yield spans[number] if found else self._added_span(turns[: index + 1], text, tools)

    def _added_span(self, turns: Sequence[Turn], text: str, tools: str) -> Span:
        """The span of the last turn, found by rendering with and without it."""
        before, after = self.render(turns[:-1], True, tools), self.render(turns, False, tools)
        if not text.startswith(after):  # as in templates that drop the reasoning of earlier turns
            raise RowProblem(
                "the chat template writes an answer differently once another turn follows it. "
                f"{_REMEDY}, or set data.supervise=last"
            )
        if not after.startswith(before) or after == before:
            raise RowProblem(
                "the chat template does not write an answer after its prompt, so there is "
                f"nothing to train on. {_REMEDY}"
            )
        return len(before), len(after)

    def _message(self, turn: Turn) -> dict[str, Any]:
        more = json.loads(turn.tool_use) if turn.tool_use else {}
        return {"role": turn.role, "content": self._content(turn), **more}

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


def syntax_fault(source: str) -> str | None:
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        return f"is broken at line {error.lineno}: {error.message}"
    return None


def today() -> str:
    return date.today().strftime("%d %b %Y")
