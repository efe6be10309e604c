"""Settings that a source lacks, and settings that an export must bring up to date."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPECIAL_TOKENS, derive_tokenizer_model
from checkpoint.errors import CheckpointError
from checkpoint.families.mllama.hf_config import updated_config
from checkpoint.source import Description, Format
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import settings_bytes

# What Meta's ChatFormat encodes: the turns as given, with no date header.
_CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<|image|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}"
    "<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}"
    "{% endif %}"
)
_IMAGE_SETTINGS = {
    "image_processor_type": "MllamaImageProcessor",
    **{f"do_{step}": True for step in ("convert_rgb", "resize", "rescale", "normalize", "pad")},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 2,
    "rescale_factor": 1 / 255,
}
_TOKENIZER_CLASS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
}
_PROCESSOR = {"processor_class": "MllamaProcessor"}


def completed_assets(assets: Assets, spec: ModelSpec) -> Assets:
    """For Meta and torchtune folders: the settings that their runtimes hold in code."""
    assets = _with_image_settings(assets, spec)
    if "tokenizer.model" not in assets.files or "tokenizer.json" in assets.files:
        return assets
    _check_tokenizer_size(assets, spec)
    derived = _token_settings(spec)
    if assets.chat_template() is None:
        derived["chat_template.json"] = {"chat_template": _CHAT_TEMPLATE}
    return _with_settings(assets, {n: file for n, file in derived.items() if n not in assets.files})


def exported_assets(
    description: Description, dtypes: Mapping[str, torch.dtype], format: Format
) -> Assets:
    """The source's files, restating the geometry, dtype and numerics of the export."""
    spec = description.spec
    assets = _with_image_settings(description.assets, spec)
    [(dtype, _)] = Counter(dtypes.values()).most_common(1)
    config = assets.settings("config.json")
    if not config:
        generation = assets.settings("generation_config.json")
        ids = {key: value for key, value in generation.items() if key.endswith("_token_id")}
        # transformers' default padding id lies outside a small embedding.
        config = {"text_config": {"pad_token_id": None, **ids}}
    settings = {"config.json": updated_config(config, spec, dtype)}
    tokenizer = assets.settings("tokenizer_config.json")
    if tokenizer.get("tokenizer_class") == "TokenizersBackend":  # unknown to transformers 4
        settings["tokenizer_config.json"] = tokenizer | _TOKENIZER_CLASS
    if template := assets.settings("chat_template.json").get("chat_template"):
        # transformers' tokenizer, unlike its processor, ignores chat_template.json.
        files = {"chat_template.jinja": template.encode(), **assets.files}
    else:
        files = dict(assets.files)
    if jinja := assets.files.get("chat_template.jinja"):
        # Before 4.52, its processor ignores chat_template.jinja.
        files.setdefault("chat_template.json", settings_bytes({"chat_template": jinja.decode()}))

    if format == "hf" and "tokenizer.model" in files:
        files["tokenizer.json"] = assets.tokenizer_json().encode()
        del files["tokenizer.model"]  # transformers takes this name for a SentencePiece model
    elif format in ("meta", "torchtune") and "tokenizer.json" in files:
        assets.settings("tokenizer.json")  # names the file if it is damaged
        if ranks := files.get("tokenizer.model") or derive_tokenizer_model(assets.tokenizer_json()):
            files["tokenizer.model"] = ranks
    return _with_settings(replace(assets, files=files), settings)


def _with_settings(assets: Assets, settings: Mapping[str, dict[str, Any]]) -> Assets:
    written = {name: settings_bytes(content) for name, content in settings.items()}
    return replace(assets, files={**assets.files, **written})


def _with_image_settings(assets: Assets, spec: ModelSpec) -> Assets:
    """In preprocessor_config.json alone, where every version of transformers finds them.

    A copy in processor_config.json would win in transformers 5, and makes 4.45 to 4.51 raise.
    """
    side = spec.vision.tile_size
    images = {
        **(assets.image_settings() or _IMAGE_SETTINGS),
        "size": {"height": side, "width": side},
        "max_image_tiles": spec.vision.max_tiles,
    }
    settings = {"preprocessor_config.json": images | _PROCESSOR}
    processor = assets.settings("processor_config.json")
    processor.pop("image_processor", None)
    if processor.keys() - _PROCESSOR.keys():
        settings["processor_config.json"] = processor
    files = {name: file for name, file in assets.files.items() if name != "processor_config.json"}
    return _with_settings(replace(assets, files=files), settings)


def _check_tokenizer_size(assets: Assets, spec: ModelSpec) -> None:
    tokens = len(assets.files["tokenizer.model"].split()) // 2 + len(SPECIAL_TOKENS) - 1
    if tokens != spec.text.vocab_size:
        raise CheckpointError(
            f"{assets.origin / 'tokenizer.model'} gives {tokens:,} tokens, but the model has "
            f"{spec.text.vocab_size:,}. Copy it again from the model's release."
        )


def _token_settings(spec: ModelSpec) -> dict[str, dict[str, Any]]:
    first_special = spec.text.vocab_size + 1 - len(SPECIAL_TOKENS)
    ids = {token: first_special + index for index, token in enumerate(SPECIAL_TOKENS)}
    bos, pad = "<|begin_of_text|>", "<|finetune_right_pad_id|>"
    stops = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
    return {
        "tokenizer_config.json": {
            **_TOKENIZER_CLASS,
            "bos_token": bos,
            "eos_token": stops[-1],
            "pad_token": pad,
            "clean_up_tokenization_spaces": False,
            "model_max_length": spec.text.max_positions,
            **_PROCESSOR,
        },
        "generation_config.json": {
            "bos_token_id": ids[bos],
            "eos_token_id": [ids[token] for token in stops],
            "pad_token_id": ids[pad],
        },
    }
