"""config.json, to and from a MllamaSpec."""

from collections.abc import Sequence
from typing import Any

from checkpoint.families.mllama.spec import MllamaSpec, MllamaText, MllamaVision, aspect_ratios
from checkpoint.formats.hf.config import (
    FieldTable,
    check_fixed,
    read_fields,
    read_rope,
    rope_settings,
)

_RELEASED_TAPS = (3, 7, 15, 23, 30)
_TEXT_FIELDS: FieldTable = {
    "vocab_size": ("vocab_size", 128256),
    "width": ("hidden_size", 4096),
    "mlp_width": ("intermediate_size", 14336),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", 8),
    "layers": ("num_hidden_layers", 40),
    "cross_layers": ("cross_attention_layers", (3, 8, 13, 18, 23, 28, 33, 38)),
    "norm_eps": ("rms_norm_eps", 1e-5),
    "max_positions": ("max_position_embeddings", 131072),
}
_VISION_FIELDS: FieldTable = {
    "width": ("hidden_size", 1280),
    "mlp_width": ("intermediate_size", 5120),
    "heads": ("attention_heads", 16),
    "layers": ("num_hidden_layers", 32),
    "global_layers": ("num_global_layers", 8),
    "taps": ("intermediate_layers_indices", _RELEASED_TAPS),
    "norm_eps": ("norm_eps", 1e-5),
    "patch_size": ("patch_size", 14),
    "tile_size": ("image_size", 448),
    "max_tiles": ("max_num_tiles", 4),
}
# Settings that a MllamaSpec cannot express, with the only value that Mllama uses.
_FIXED: dict[str, dict[str, Any]] = {
    "text_config": {"hidden_act": "silu"},
    "vision_config": {"hidden_act": "gelu", "num_channels": 3},
}
_OWN_KEY = "tiletune"


def parse_config(config: dict[str, Any]) -> MllamaSpec:
    text, vision = config.get("text_config") or {}, dict(config.get("vision_config") or {})
    check_fixed(config, _FIXED)
    if "num_attention_heads" in vision:  # an alias that transformers accepts
        vision["attention_heads"] = vision["num_attention_heads"]
    vision["intermediate_layers_indices"] = _own_taps(vision, config.get(_OWN_KEY, {}))
    spec = MllamaSpec(
        MllamaText(**read_fields(text, _TEXT_FIELDS), **read_rope(text, 500000.0)),
        MllamaVision(**read_fields(vision, _VISION_FIELDS)),
        config.get("image_token_id", config.get("image_token_index", 128256)),
        config.get(_OWN_KEY, {}).get("numerics", "transformers"),
    )
    ratios = [tuple(ratio) for ratio in vision.get("supported_aspect_ratios") or aspect_ratios(4)]
    if ratios != aspect_ratios(spec.vision.max_tiles):
        raise ValueError(
            "supported_aspect_ratios is not the list that the image processor derives from "
            f"max_num_tiles, {spec.vision.max_tiles}"
        )
    return spec


def updated_config(config: dict[str, Any], spec: MllamaSpec) -> dict[str, Any]:
    """`config` with every size stated, in the spellings of transformers 4 and 5."""
    text: dict[str, Any] = {"model_type": "mllama_text_model", **_FIXED["text_config"]}
    vision: dict[str, Any] = {"model_type": "mllama_vision_model", **_FIXED["vision_config"]}
    text |= config.get("text_config") or {}
    vision |= config.get("vision_config") or {}
    text |= {key: getattr(spec.text, field) for field, (key, _) in _TEXT_FIELDS.items()}
    vision |= {key: getattr(spec.vision, field) for field, (key, _) in _VISION_FIELDS.items()}
    vision["vision_output_dim"] = spec.vision.output_width
    vision["supported_aspect_ratios"] = aspect_ratios(spec.vision.max_tiles)
    text |= rope_settings(spec.text)
    return {
        "architectures": ["MllamaForConditionalGeneration"],
        **config,
        "model_type": "mllama",
        "image_token_index": spec.image_token_id,
        _OWN_KEY: {"numerics": spec.numerics, "taps": spec.vision.taps},
        "text_config": text,
        "vision_config": vision,
    }


def _own_taps(vision: dict[str, Any], record: dict[str, Any]) -> Sequence[int]:
    """Users lower the indices by one, so that transformers 4.56 taps what the model trained on."""
    key, released = _VISION_FIELDS["taps"][0], _RELEASED_TAPS
    stated: Sequence[int] = vision.get(key, released)
    recorded: Sequence[int] = record.get("taps", released)
    taps_inputs = record.get("numerics", "transformers") != "transformers"
    lowered = taps_inputs and list(stated) == [tap - 1 for tap in recorded]
    return recorded if lowered else stated
