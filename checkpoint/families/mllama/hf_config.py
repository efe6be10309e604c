"""config.json, to and from a ModelSpec."""

from pathlib import Path
from typing import Any

import torch

from checkpoint.errors import CheckpointError
from checkpoint.spec import ModelSpec, RopeScaling, TextSpec, VisionSpec, aspect_ratios
from checkpoint.storage.files import interpreting

# Spec field: its key, and the default of transformers, which many configs omit.
_TEXT_FIELDS: dict[str, tuple[str, Any]] = {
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
_VISION_FIELDS: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", 1280),
    "mlp_width": ("intermediate_size", 5120),
    "heads": ("attention_heads", 16),
    "layers": ("num_hidden_layers", 32),
    "global_layers": ("num_global_layers", 8),
    "taps": ("intermediate_layers_indices", (3, 7, 15, 23, 30)),
    "norm_eps": ("norm_eps", 1e-5),
    "patch_size": ("patch_size", 14),
    "tile_size": ("image_size", 448),
    "max_tiles": ("max_num_tiles", 4),
}
_ROPE_FIELDS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_positions": "original_max_position_embeddings",
}
# Settings that a ModelSpec cannot express, with the only value that Mllama uses.
_FIXED: dict[str, dict[str, Any]] = {
    "text_config": {"hidden_act": "silu"},
    "vision_config": {"hidden_act": "gelu", "num_channels": 3},
}
_OWN_KEY = "tiletune"


def spec_from_config(config: dict[str, Any], path: Path) -> ModelSpec:
    if config.get("model_type") != "mllama":
        raise CheckpointError(
            f"{path} describes a model of type {config.get('model_type')!r}. "
            "Use a Llama 3.2 Vision checkpoint, whose type is 'mllama'."
        )
    if config.get("quantization_config"):
        raise CheckpointError(f"{path} describes a quantized model. Use the unquantized one.")
    with interpreting(path):
        spec = _parse(config)
        spec.check()
    return spec


def _parse(config: dict[str, Any]) -> ModelSpec:
    text, vision = config.get("text_config") or {}, dict(config.get("vision_config") or {})
    for section, settings in _FIXED.items():
        for key, value in settings.items():
            if (stated := (config.get(section) or {}).get(key, value)) != value:
                raise ValueError(f"{section}.{key} is {stated!r}, and only {value!r} is supported")
    if "num_attention_heads" in vision:  # an alias that transformers accepts
        vision["attention_heads"] = vision["num_attention_heads"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or text.get("rope_theta") or 500000.0
    spec = ModelSpec(
        TextSpec(
            **_fields(text, _TEXT_FIELDS), rope_theta=float(theta), rope_scaling=_scaling(rope)
        ),
        VisionSpec(**_fields(vision, _VISION_FIELDS)),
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


def _fields(section: dict[str, Any], table: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for field, (key, default) in table.items():
        value = default if section.get(key) is None else section[key]
        fields[field] = tuple(value) if isinstance(default, tuple) else value
    return fields


def _scaling(rope: dict[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise ValueError(f"rope_type is {kind!r}, and only 'llama3' and 'default' are supported")
    return RopeScaling(**{field: rope[key] for field, key in _ROPE_FIELDS.items()})


def updated_config(config: dict[str, Any], spec: ModelSpec, dtype: torch.dtype) -> dict[str, Any]:
    """`config` with every size stated, in the spellings of transformers 4 and 5."""
    text: dict[str, Any] = {"model_type": "mllama_text_model", **_FIXED["text_config"]}
    vision: dict[str, Any] = {"model_type": "mllama_vision_model", **_FIXED["vision_config"]}
    text |= config.get("text_config") or {}
    vision |= config.get("vision_config") or {}
    text |= {key: getattr(spec.text, field) for field, (key, _) in _TEXT_FIELDS.items()}
    vision |= {key: getattr(spec.vision, field) for field, (key, _) in _VISION_FIELDS.items()}
    vision["vision_output_dim"] = spec.vision.output_width
    vision["supported_aspect_ratios"] = aspect_ratios(spec.vision.max_tiles)

    rope: dict[str, Any] = {"rope_type": "default"}
    if scaling := spec.text.rope_scaling:
        rope = {key: getattr(scaling, field) for field, key in _ROPE_FIELDS.items()}
        rope["rope_type"] = "llama3"
    theta = {"rope_theta": spec.text.rope_theta}
    # transformers 4 reads rope_scaling["rope_type"] even when nothing is scaled.
    text |= {**theta, "rope_scaling": rope, "rope_parameters": rope | theta}

    dtypes = dict.fromkeys(("torch_dtype", "dtype"), str(dtype).removeprefix("torch."))
    for section in (text, vision):
        section |= {key: value for key, value in dtypes.items() if key in section}
    return {
        "architectures": ["MllamaForConditionalGeneration"],
        **config,
        "model_type": "mllama",
        "image_token_index": spec.image_token_id,
        **dtypes,
        _OWN_KEY: {"numerics": spec.numerics},
        "text_config": text,
        "vision_config": vision,
    }
