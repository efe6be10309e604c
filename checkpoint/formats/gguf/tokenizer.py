"""A byte-level or SentencePiece BPE tokenizer and its chat template, as GGUF metadata.

llama.cpp replaces an image with a media marker, and passes that to the chat template as text.
SmolVLM's template would then write a space before it, which it never does before an image. So a
wrapper turns markers into image parts, and then turns the rendered image tokens back into markers.
"""

import json
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPLIT_PATTERN
from checkpoint.errors import CheckpointError
from checkpoint.storage.files import interpreting

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6
_SPACE = "\u2581"  # as SentencePiece spells it
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_ESCAPES_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
# (pre-tokenizer steps, ignore_merges) -> the name of llama.cpp's built-in equivalent
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((SPLIT_PATTERN, "bytes"), False): "dbrx",
    ((SPLIT_PATTERN, "bytes"), True): "llama-bpe",
}
_BEFORE = """\
{%- set tiletune = namespace(messages=[], parts=[], has_image=false, marker='') -%}
{%- for message in messages -%}
  {%- set tiletune.parts = [] -%}
  {%- set tiletune.has_image = false -%}
  {%- if message.content is string -%}
    {%- set given = [{'type': 'text', 'text': message.content}] -%}
  {%- else -%}
    {%- set given = message.content or [] -%}
  {%- endif -%}
  {%- for part in given -%}
    {%- for piece in (part.text or '').split('<__media') -%}
      {%- if loop.first -%}
        {%- set text = piece -%}
      {%- else -%}
        {%- set tiletune.has_image = true -%}
        {%- set tiletune.marker = '<__media' + piece.split('>')[0] + '>' -%}
        {%- set tiletune.parts = tiletune.parts + [{'type': 'image'}] -%}
        {%- set text = piece.split('>')[1:] | join('>') -%}
      {%- endif -%}
      {%- if text -%}
        {%- set tiletune.parts = tiletune.parts + [{'type': 'text', 'text': text}] -%}
      {%- endif -%}
    {%- endfor -%}
  {%- endfor -%}
  {%- if tiletune.has_image or not (TAKES_STRINGS or message.tool_calls) -%}
    {%- set turn = {'role': message.role, 'content': tiletune.parts} -%}
  {%- else -%}
    {%- set turn = message -%}
  {%- endif -%}
  {%- set tiletune.messages = tiletune.messages + [turn] -%}
{%- endfor -%}
{%- set messages = tiletune.messages -%}
{%- set tiletune_prompt %}"""
_AFTER = """{% endset -%}
{{- tiletune_prompt.replace(IMAGE, AROUND + tiletune.marker + AROUND)
    if tiletune.marker else tiletune_prompt -}}"""


class ChatTokens(NamedTuple):
    turn_end: str  # a stop token besides the checkpoint's own, if the tokenizer has it
    image: str  # what the chat template writes for an image
    around_image: str = ""  # what transformers adds on both sides of it, and llama.cpp does not


def vocabulary_settings(
    assets: Assets, size: int, image_token_id: int, chat: ChatTokens
) -> dict[str, Any]:
    path, stated = assets.origin / "tokenizer.json", assets.settings("tokenizer_config.json")
    template = assets.chat_template()
    if not isinstance(template, str):
        raise CheckpointError(
            f"{assets.origin} has no single chat template, which llama.cpp needs. Put it there "
            "as chat_template.jinja."
        )
    with interpreting(path):
        content = json.loads(assets.tokenizer_json())
        added = {int(i): token for i, token in (stated.get("added_tokens_decoder") or {}).items()}
        added |= {token["id"]: token for token in content["added_tokens"]}
        texts = {index: text for text, index in content["model"]["vocab"].items()}
        texts |= {index: token["content"] for index, token in added.items()}
        tokens = [texts.get(index, f"<unused {index}>") for index in range(size)]
        model = _byte_level(content) or _sentencepiece(content, tokens)
    if model is None:
        raise CheckpointError(
            f"{path} splits text in a way that tiletune knows no llama.cpp name for. Convert with "
            "--to hf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
        )
    ids = {text: index for index, text in texts.items() if index < size}
    named = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (assets.settings("special_tokens_map.json") | stated).items()
        if name in ("bos_token", "eos_token", "pad_token")
    }
    bos, eos, pad = (ids.get(named.get(f"{name}_token", "")) for name in ("bos", "eos", "pad"))
    stops = [
        i for i in dict.fromkeys((eos, ids.get(chat.turn_end), *assets.stop_tokens())) if i in texts
    ]
    roles = {"bos": bos, "padding": pad} | dict(zip(("eos", "eot", "eom"), stops, strict=False))

    def kind(index: int) -> int:
        if model["model"] == "llama":
            if tokens[index] in _BYTES:
                return _BYTE
            if _SPACE in tokens[index]:  # llama.cpp would not turn it back in an added token
                return _NORMAL
        if index not in added:
            return _NORMAL if index in texts else _UNUSED
        # llama.cpp hides control tokens in a reply, but some models answer with special tokens.
        is_structure = index in (*roles.values(), image_token_id) or texts[index] in template
        return _CONTROL if added[index].get("special") and is_structure else _USER_DEFINED

    settings = {
        **model,
        "tokens": tokens,
        "token_type": list(map(kind, range(size))),
        "add_bos_token": Tokenizer.from_str(assets.tokenizer_json()).encode("").ids == [bos],
        **{f"{role}_token_id": index for role, index in roles.items() if index is not None},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | {
        "tokenizer.chat_template": _with_media_markers(template, chat)
    }


def _merges(content: dict[str, Any]) -> list[list[str]]:
    return [m.split(" ") if isinstance(m, str) else m for m in content["model"]["merges"]]


def _byte_level(content: dict[str, Any]) -> dict[str, Any] | None:
    if (splitter := _splitter(content)) is None:
        return None
    return {"model": "gpt2", "pre": splitter, "merges": list(map(" ".join, _merges(content)))}


def _sentencepiece(content: dict[str, Any], tokens: list[str]) -> dict[str, Any] | None:
    """llama.cpp merges the two neighbours that make the token with the highest score."""
    model, splitter = content["model"], content.get("pre_tokenizer")
    if not (
        content.get("normalizer") == _ESCAPES_SPACES
        and (not splitter or splitter.get("pattern") == {"String": " "})  # no space is left
        and model.get("byte_fallback")
        and not model.get("ignore_merges")
        and model["vocab"].keys() >= _BYTES
    ):
        return None
    merges = _merges(content)
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    # It has no list of merges, so that list must hold every way to make a token of two.
    pieces = model["vocab"].keys() - {token["content"] for token in content["added_tokens"]}
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    if not set(map(tuple, merges)).issuperset(filter(pieces.issuperset, splits)):
        return None
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "scores": scores, "add_space_prefix": False}


def _splitter(content: dict[str, Any]) -> str | None:
    def step(stated: dict[str, Any]) -> str | None:
        match stated:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return "words" if stated.get("use_regex", True) else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
                return pattern
        return None

    model, splitter = content["model"], content.get("pre_tokenizer") or {}
    steps: Any = tuple(map(step, splitter.get("pretokenizers", [splitter])))
    is_plain = model.get("type") == "BPE" and not content.get("normalizer")
    return _PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges")))) if is_plain else None


def _with_media_markers(template: str, chat: ChatTokens) -> str:
    before = _BEFORE.replace("TAKES_STRINGS", json.dumps(" string" in template))
    after = _AFTER.replace("AROUND", json.dumps(chat.around_image))
    # Jinja drops the newline that ends a template.
    return before + template.removesuffix("\n") + after.replace("IMAGE", json.dumps(chat.image))
