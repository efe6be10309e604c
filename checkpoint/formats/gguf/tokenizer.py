"""A byte-level BPE tokenizer and its chat template, as GGUF metadata.

llama.cpp replaces an image with a media marker, and passes that to the chat template as text.
SmolVLM's template would then write a space before it, which it never does before an image. So a
wrapper turns markers into image parts, and then turns the rendered image tokens back into markers.
"""

import json
from typing import Any

from tokenizers import Tokenizer

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPLIT_PATTERN
from checkpoint.errors import CheckpointError
from checkpoint.storage.files import interpreting

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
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
{{- tiletune_prompt.replace(IMAGE, tiletune.marker or IMAGE) -}}"""


def vocabulary_settings(
    assets: Assets, size: int, image_token_id: int, turn_end: str
) -> dict[str, Any]:
    """The stop tokens are the checkpoint's own, plus `turn_end` if the tokenizer has it."""
    path, stated = assets.origin / "tokenizer.json", assets.settings("tokenizer_config.json")
    template = assets.chat_template()
    if not isinstance(template, str):
        raise CheckpointError(
            f"{assets.origin} has no single chat template, which llama.cpp needs. Put it there "
            "as chat_template.jinja."
        )
    with interpreting(path):
        content = json.loads(assets.tokenizer_json())
        splitter = _splitter(content)
        added = {int(i): token for i, token in (stated.get("added_tokens_decoder") or {}).items()}
        added |= {token["id"]: token for token in content["added_tokens"]}
        texts = {index: text for text, index in content["model"]["vocab"].items()}
        texts |= {index: token["content"] for index, token in added.items()}
        merges = [m if isinstance(m, str) else " ".join(m) for m in content["model"]["merges"]]
    if splitter is None:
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
        i for i in dict.fromkeys((eos, ids.get(turn_end), *assets.stop_tokens())) if i in texts
    ]
    roles = {"bos": bos, "padding": pad} | dict(zip(("eos", "eot", "eom"), stops, strict=False))

    def kind(index: int) -> int:
        if index not in added:
            return _NORMAL if index in texts else _UNUSED
        # llama.cpp hides control tokens in a reply, but some models answer with special tokens.
        is_structure = index in (*roles.values(), image_token_id) or texts[index] in template
        return _CONTROL if added[index].get("special") and is_structure else _USER_DEFINED

    settings = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": [texts.get(index, f"<unused {index}>") for index in range(size)],
        "token_type": list(map(kind, range(size))),
        "merges": merges,
        "add_bos_token": Tokenizer.from_str(assets.tokenizer_json()).encode("").ids == [bos],
        **{f"{role}_token_id": index for role, index in roles.items() if index is not None},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | {
        "tokenizer.chat_template": with_media_markers(template, texts.get(image_token_id, ""))
    }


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


def with_media_markers(template: str, image_token: str) -> str:
    before = _BEFORE.replace("TAKES_STRINGS", json.dumps(" string" in template))
    # Jinja drops the newline that ends a template.
    return before + template.removesuffix("\n") + _AFTER.replace("IMAGE", json.dumps(image_token))
