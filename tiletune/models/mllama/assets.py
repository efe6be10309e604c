"""Mllama's tokenizer and processor settings: defaults for a checkpoint, and updates on export."""

from typing import Any

from checkpoint.assets.bundle import Assets
from checkpoint.assets.tokenizer_files import SPECIAL_TOKENS, TOKENIZER_CLASS
from checkpoint.errors import CheckpointError
from tiletune.models.mllama.config import MllamaSpec, updated_config

# What Meta's ChatFormat encodes: the turns as given, with no date header.
CHAT_TEMPLATE = (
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
IMAGE_SETTINGS = {
    "image_processor_type": "MllamaImageProcessor",
    **{f"do_{step}": True for step in ("convert_rgb", "resize", "rescale", "normalize", "pad")},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": 2,
    "rescale_factor": 1 / 255,
}
STOP_TOKENS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_PROCESSOR = {"processor_class": "MllamaProcessor"}


def completed_assets(assets: Assets, spec: MllamaSpec) -> Assets:
    """For Meta and torchtune folders: the settings that their runtimes hold in code."""
    assets = _with_image_settings(assets, spec)
    if "tokenizer.model" not in assets.files or "tokenizer.json" in assets.files:
        return assets
    _check_tokenizer_size(assets, spec)
    derived = _token_settings(spec)
    if assets.chat_template() is None:
        derived["chat_template.json"] = {"chat_template": CHAT_TEMPLATE}
    return assets.with_settings({n: file for n, file in derived.items() if n not in assets.files})


def updated_assets(assets: Assets, spec: MllamaSpec) -> Assets:
    config = assets.settings("config.json")
    if not config:
        generation = assets.settings("generation_config.json")
        ids = {key: value for key, value in generation.items() if key.endswith("_token_id")}
        # transformers' default padding id lies outside a small embedding.
        config = {"text_config": {"pad_token_id": None, **ids}}
    updated = {"config.json": updated_config(config, spec)}
    return _with_image_settings(assets, spec).with_settings(updated)


def _with_image_settings(assets: Assets, spec: MllamaSpec) -> Assets:
    side = spec.vision.tile_size
    geometry = {"size": {"height": side, "width": side}, "max_image_tiles": spec.vision.max_tiles}
    return assets.with_image_settings(
        (assets.image_settings() or IMAGE_SETTINGS) | geometry | _PROCESSOR
    )


def _check_tokenizer_size(assets: Assets, spec: MllamaSpec) -> None:
    tokens = len(assets.files["tokenizer.model"].split()) // 2 + len(SPECIAL_TOKENS) - 1
    if tokens != spec.text.vocab_size:
        raise CheckpointError(
            f"{assets.origin / 'tokenizer.model'} gives {tokens:,} tokens, but the model has "
            f"{spec.text.vocab_size:,}. Copy it again from the model's release."
        )


def _token_settings(spec: MllamaSpec) -> dict[str, dict[str, Any]]:
    first_special = spec.text.vocab_size + 1 - len(SPECIAL_TOKENS)
    ids = {token: first_special + index for index, token in enumerate(SPECIAL_TOKENS)}
    bos, pad = "<|begin_of_text|>", "<|finetune_right_pad_id|>"
    return {
        "tokenizer_config.json": {
            **TOKENIZER_CLASS,
            "bos_token": bos,
            "eos_token": STOP_TOKENS[-1],
            "pad_token": pad,
            "clean_up_tokenization_spaces": False,
            "model_max_length": spec.text.max_positions,
            **_PROCESSOR,
        },
        "generation_config.json": {
            "bos_token_id": ids[bos],
            "eos_token_id": [ids[token] for token in STOP_TOKENS],
            "pad_token_id": ids[pad],
        },
    }
