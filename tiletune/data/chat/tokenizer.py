"""Tokenizes a conversation, and marks the tokens that the loss covers."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from tokenizers import AddedToken, Tokenizer

from checkpoint.assets.bundle import Assets
from tiletune.data.chat.template import EXCHANGE, ChatConventions, ChatTemplate
from tiletune.data.conversation import RowProblem, Turn
from tiletune.data.formats.cells import check_unicode
from tiletune.errors import UserError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
# Inserted into a special token that a message spells out, so that only those the template
# writes are recognized. It is a lone surrogate, which valid text never holds.
_BREAK = "\ud800"


def load_tokenizer(assets: Assets, is_structural: Callable[[str], bool]) -> Tokenizer:
    """Only structural tokens stay special. Text can spell the others, and decoding keeps them."""
    content = assets.tokenizer_json()
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # tokenizers raises no narrower kind
        raise UserError(
            f"{assets.origin / 'tokenizer.json'} is damaged ({error}). Download it again."
        ) from error
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.special and not is_structural(token.content) for token in added):
        settings = json.loads(content)
        for token in settings["added_tokens"]:
            token["special"] = token["special"] and is_structural(token["content"])
        tokenizer = Tokenizer.from_str(json.dumps(settings))
    known = {token.content for token in added}
    for token in _listed_tokens(assets):
        if token["content"] not in known:
            known.add(token["content"])
            flags = {flag: token.get(flag, False) for flag in _FLAGS}
            special = is_structural(token["content"])
            tokenizer.add_tokens([AddedToken(token["content"], special=special, **flags)])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def for_continuations(tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer for text after a special token, where SentencePiece adds no leading space."""
    if getattr(tokenizer.pre_tokenizer, "prepend_scheme", None) != "first":
        return tokenizer
    continuing = Tokenizer.from_str(tokenizer.to_str())
    continuing.pre_tokenizer.prepend_scheme = "never"
    return continuing


def _listed_tokens(assets: Assets) -> Iterator[dict[str, Any]]:
    """The added tokens in tokenizer_config.json. transformers adds any that are missing."""
    settings = assets.settings("tokenizer_config.json")
    by_id = settings.get("added_tokens_decoder") or {}
    yield from (by_id[index] for index in sorted(by_id, key=int))
    for name in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(name)
        for token in listed if isinstance(listed, list) else ():
            yield token if isinstance(token, dict) else {"content": token}


class ChatTokenizer:
    def __init__(
        self, assets: Assets, conventions: ChatConventions, image_token: int, date: str
    ) -> None:
        self._template = ChatTemplate(assets, conventions, date)
        self.template_source = self._template.source
        self._image_token, self._image_text = image_token, conventions.image_token
        self._core = load_tokenizer(assets, self._template.is_structural)
        added = self._core.get_added_tokens_decoder()
        self.added_words = {i: token.content for i, token in added.items() if not token.special}
        self.ordinary_tokens: int = self._core.get_vocab_size(with_added_tokens=False)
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
        # transformers prepends BOS to a prompt that lacks it, if the tokenizer is set to.
        bos = self._template.bos
        self._bos = bos if self._core.encode("").ids == [self._special.get(bos)] else ""
        self._continuing = for_continuations(self._core)
        self._keep_special_tokens_as_text()

        exchange: list[int] = []
        answer: list[int] = []
        with suppress(RowProblem):  # the check of each row reports it
            exchange, supervised = self.encode(EXCHANGE, generation_prompt=False)
            answer = list(compress(exchange, supervised))
        # The added tokens that the template writes around every question and answer.
        self.turn_markers = sorted(added.keys() & exchange)
        stops = (self._special[name] for name in conventions.stop_tokens if name in self._special)
        self.stop_tokens = frozenset((*assets.stop_tokens(), *stops, *added.keys() & answer[-1:]))
        self.ends_answers = not answer or not self.stop_tokens.isdisjoint(answer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._keep_special_tokens_as_text()  # pickling a Tokenizer loses this setting

    def _keep_special_tokens_as_text(self) -> None:
        self._core.encode_special_tokens = self._continuing.encode_special_tokens = True

    def check(self, turns: Sequence[Turn], tools: str) -> None:
        self._template.check_nothing_is_lost(turns, tools)

    def encode(
        self,
        turns: Sequence[Turn],
        generation_prompt: bool,
        tools: str = "",
        limit: int = sys.maxsize,
    ) -> tuple[list[int], list[bool]]:
        """Token ids and the loss mask. Tokenizing stops soon after `limit` tokens."""
        turns = [
            Turn(role, tuple(map(self._escape, parts)), supervised, self._escape(tool_use))
            for role, parts, supervised, tool_use in turns
        ]
        tools = self._escape(tools)
        text = self._template.render(turns, generation_prompt, tools)
        bos = "" if text.startswith(self._bos) else self._bos
        tokens, offsets = self._tokenize(bos + text, limit, opening=len(bos))
        reached = offsets[-1] + 1 - len(bos) if offsets else 0

        trained = bytearray(len(text))  # per character
        for start, stop in self._template.trained_spans(turns, text, tools):
            if start >= reached:  # finding a span may cost a render of all earlier turns
                break
            # Whitespace after the token that ends a turn is never generated.
            if (answer := text[start:stop].rstrip()).endswith(self._endings):
                stop = start + len(answer)
            trained[start:stop] = b"\1" * (stop - start)
        trained[:0] = bytes(len(bos))

        images = sum(not isinstance(part, str) for turn in turns for part in turn.parts)
        written = tokens.count(self._image_token) + text.count(self._image_text, max(reached, 0))
        if written != images:
            raise RowProblem(
                f"the chat template writes {written} image tokens for {images} images. "
                "Keep images in user turns, or set data.chat_template"
            )
        pairs = zip(tokens, offsets, strict=True)
        return tokens, [bool(trained[at]) and token != self._image_token for token, at in pairs]

    def count(self, text: str) -> int:
        return len(self._continuing.encode(text, add_special_tokens=False))

    def encode_markup(self, text: str) -> list[int]:
        """Tokenize tiletune's own text, in which special tokens are not escaped."""
        return self._tokenize(text, sys.maxsize, opening=None)[0]

    def _tokenize(self, text: str, limit: int, opening: int | None) -> tuple[list[int], list[int]]:
        """Token ids, and for each the offset of the character that decides its loss mask.

        `opening` is the offset at which transformers' own input would start, after any added BOS.
        """
        tokens: list[int] = []
        offsets: list[int] = []
        start = 0
        for piece in filter(None, self._pattern.split(text)):
            own: Sequence[int] = range(start, start := start + len(piece))
            if piece in self._special:
                tokens.append(self._special[piece])
                offsets.append(own[0])
            else:
                core = self._core if own[0] == opening else self._continuing
                if _BREAK in piece:
                    own = [at for at in own if text[at] != _BREAK]
                encoding = core.encode(piece.replace(_BREAK, ""), add_special_tokens=False)
                tokens += encoding.ids
                # Use a token's last character: an answer's leading newline merges with the header.
                offsets += (own[max(stop - 1, 0)] for _, stop in encoding.offsets)
            if len(tokens) > limit:
                break
        return tokens, offsets

    def decode(self, tokens: Sequence[int], *, keep_special: bool) -> str:
        text: str = self._core.decode(list(tokens), skip_special_tokens=not keep_special)
        return text

    def _escape(self, part: Any) -> Any:
        if not isinstance(part, str):
            return part
        check_unicode(part)
        return self._pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], part)
