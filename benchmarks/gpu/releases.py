"""The config and processor of Gemma 3 4B and Qwen3-VL 8B, written without a download.

The sizes, image settings and chat templates are the releases'. The tokenizers are not: they have
one token for each of the given words, and spell out any other.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from checkpoint.formats.hf.config import Settings
from tests.support.gemma3 import gemma_tokenizer
from tests.support.qwen3_vl import RELEASES as QWEN3_VL_RELEASES
from tests.support.qwen3_vl import qwen_tokenizer
from tests.support.tiny import released_template
from tiletune.models.gemma3 import config as gemma3
from tiletune.models.qwen3_vl import config as qwen3_vl

_ROLES = ("user", "assistant", "model")


def write_gemma3_settings(folder: Path, words: Iterable[str]) -> None:
    config = gemma3.RELEASES["google/gemma-3-4b-it"]
    size = dict.fromkeys(("height", "width"), config["vision_config"]["image_size"])
    tokenizer = _with_words(gemma_tokenizer(), words)
    transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=size, **gemma3.IMAGE_SETTINGS),
        tokenizer,
        released_template("gemma3"),
    ).save_pretrained(folder)
    names = ("boi_token", "eoi_token", "image_token")
    token_ids = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names}
    _write_config(folder, "Gemma3ForConditionalGeneration", config | token_ids)


def write_qwen3_vl_settings(folder: Path, words: Iterable[str]) -> None:
    config = QWEN3_VL_RELEASES["Qwen/Qwen3-VL-8B-Instruct"]
    patch_size = transformers.Qwen3VLVisionConfig(**config["vision_config"]).patch_size
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=patch_size, **qwen3_vl.IMAGE_SETTINGS),
        _with_words(qwen_tokenizer(), words),
        transformers.Qwen3VLVideoProcessor(),
        released_template("qwen3_vl"),
    )
    processor.save_pretrained(folder)
    keys = (f"{name}_token_id" for name in ("image", "video", "vision_start", "vision_end"))
    token_ids = {key: getattr(processor, key) for key in keys}
    _write_config(folder, "Qwen3VLForConditionalGeneration", config | token_ids)


def _with_words(tokenizer: Any, words: Iterable[str]) -> Any:
    """As in the released vocabularies, a word's token includes the space before it."""
    tokenizer.add_tokens([*_ROLES, *(space + word for word in words for space in ("", " "))])
    return tokenizer


def _write_config(folder: Path, architecture: str, config: Settings) -> None:
    # Unsloth chooses the model's class by `architectures`.
    stated = config | {"architectures": [architecture], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(stated))
