"""Turns as token ids, and which of them the loss covers."""

import re
from collections.abc import Sequence
from typing import Any

from checkpoint.assets.bundle import Assets
from tiletune.data.processing.chat_template import ChatConventions, ChatTemplate
from tiletune.data.processing.vocabulary import load_tokenizer
from tiletune.data.rows.cells import check_unicode
from tiletune.data.rows.conversation import RowProblem, Turn
from tiletune.errors import UserError

# Put inside a special token that a message spells out, so that only the template's own are
# recognized. It is half a surrogate pair, which valid text never holds.
_BREAK = "\ud800"


class ChatTokenizer:
    def __init__(
        self, assets: Assets, conventions: ChatConventions, image_token: int, date: str
    ) -> None:
        self._template = ChatTemplate(assets, conventions, date)
        self._image_token = image_token
        self._core = load_tokenizer(assets, self._template.is_structural)
        added = self._core.get_added_tokens_decoder()
        self.added_words = {i: token.content for i, token in added.items() if not token.special}
        self._special: dict[str, int] = {
            token.content: index for index, token in added.items() if token.special
        }
        self._special.setdefault(conventions.image_token, image_token)
        if conventions.has_one_bos and self._template.bos not in self._special:
            raise UserError(
                f"The tokenizer in {assets.origin} has no {self._template.bos} token. "
                "Copy the tokenizer files from the model's release."
            )
        longest_first = sorted(self._special, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._endings = tuple(self._special)
        # transformers adds this to a prompt that lacks it, if the tokenizer asks for that.
        bos = self._template.bos
        self._bos = bos if self._core.encode("").ids == [self._special.get(bos)] else ""
        self._core.encode_special_tokens = True
        self.stop_tokens = _stop_tokens(assets, conventions, self._special)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._core.encode_special_tokens = True  # a Tokenizer's pickle leaves it out

    def check(self, turns: Sequence[Turn], tools: str) -> None:
        self._template.check_nothing_is_lost(turns, tools)

    def encode(
        self, turns: Sequence[Turn], generation_prompt: bool, tools: str = ""
    ) -> tuple[list[int], list[bool]]:
        turns = [
            Turn(role, tuple(map(self._escape, parts)), supervised, self._escape(tool_use))
            for role, parts, supervised, tool_use in turns
        ]
        tools = self._escape(tools)
        text = self._template.render(turns, generation_prompt, tools)
        trained = bytearray(len(text))  # per character
        if any(turn.supervised for turn in turns):
            answers = (turn for turn in turns if turn.role == "assistant")
            spans = self._template.answer_spans(turns, text, tools)
            for turn, (start, stop) in zip(answers, spans, strict=True):
                # Whitespace after the token that ends a turn is never generated.
                if (answer := text[start:stop].rstrip()).endswith(self._endings):
                    stop = start + len(answer)
                trained[start:stop] = bytes([turn.supervised]) * (stop - start)

        if not text.startswith(self._bos):
            text, trained = self._bos + text, bytearray(len(self._bos)) + trained
        tokens, supervised = self._tokenize(text, trained)
        images = sum(not isinstance(part, str) for turn in turns for part in turn.parts)
        if tokens.count(self._image_token) != images:
            raise RowProblem(
                f"the chat template writes {tokens.count(self._image_token)} image tokens for "
                f"{images} images. Keep images in user turns, or set data.chat_template"
            )
        return tokens, supervised

    def encode_markup(self, text: str) -> list[int]:
        """For text of our own, whose special tokens are meant."""
        return self._tokenize(text, bytearray(len(text)))[0]

    def _tokenize(self, text: str, trained: bytearray) -> tuple[list[int], list[bool]]:
        tokens: list[int] = []
        supervised: list[bool] = []
        start = 0
        for piece in filter(None, self._pattern.split(text)):
            flags = trained[start : start + len(piece)]
            start += len(piece)
            if piece in self._special:
                tokens.append(self._special[piece])
                supervised.append(bool(flags[0]) and tokens[-1] != self._image_token)
                continue
            if _BREAK in piece:
                flags = bytearray(f for f, c in zip(flags, piece, strict=True) if c != _BREAK)
            encoding = self._core.encode(piece.replace(_BREAK, ""), add_special_tokens=False)
            tokens += encoding.ids
            # By its last character: an answer's leading newline merges with the header's.
            supervised += (bool(flags[max(stop - 1, 0)]) for _, stop in encoding.offsets)
        return tokens, supervised

    def decode(self, tokens: Sequence[int], *, keep_special: bool) -> str:
        text: str = self._core.decode(list(tokens), skip_special_tokens=not keep_special)
        return text

    def _escape(self, part: Any) -> Any:
        if not isinstance(part, str):
            return part
        check_unicode(part)
        return self._pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], part)


def _stop_tokens(
    assets: Assets, conventions: ChatConventions, special: dict[str, int]
) -> frozenset[int]:
    tokens = {special[name] for name in conventions.stop_tokens if name in special}
    text_config = assets.settings("config.json").get("text_config") or {}
    stated = assets.settings("generation_config.json").get("eos_token_id")
    stated = text_config.get("eos_token_id") if stated is None else stated
    tokens.update([stated] if isinstance(stated, int) else stated or [])
    return frozenset(tokens)
