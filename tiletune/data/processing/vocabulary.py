"""A checkpoint's tokenizer, in which only the tokens that structure a chat are special."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer

from checkpoint.assets.bundle import Assets
from tiletune.errors import UserError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def load_tokenizer(assets: Assets, is_structural: Callable[[str], bool]) -> Tokenizer:
    """Any other added token is a word like the rest: text can spell it, and decoding keeps it."""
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
    """For text that follows a special token. SentencePiece puts a space before the first alone."""
    if getattr(tokenizer.pre_tokenizer, "prepend_scheme", None) != "first":
        return tokenizer
    continuing = Tokenizer.from_str(tokenizer.to_str())
    continuing.pre_tokenizer.prepend_scheme = "never"
    return continuing


def _listed_tokens(assets: Assets) -> Iterator[dict[str, Any]]:
    """transformers adds these too, where tokenizer.json lacks them."""
    settings = assets.settings("tokenizer_config.json")
    by_id = settings.get("added_tokens_decoder") or {}
    yield from (by_id[index] for index in sorted(by_id, key=int))
    for name in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(name)
        for token in listed if isinstance(listed, list) else ():
            yield token if isinstance(token, dict) else {"content": token}
