"""The parts of config.json that all model families share."""

from collections.abc import Mapping
from typing import Any

import torch

from checkpoint.spec import Numerics, RopeScaling, TextSpec

Settings = dict[str, Any]
# Spec field -> (config.json key, transformers' default). Many configs omit default values.
FieldTable = Mapping[str, tuple[str, Any]]
OWN_KEY = "tiletune"  # the section of config.json in which an export records its numerics

_LLAMA_FIELDS: FieldTable = {
    "vocab_size": ("vocab_size", 32000),
    "hidden_size": ("hidden_size", 4096),
    "intermediate_size": ("intermediate_size", 11008),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "layers": ("num_hidden_layers", 32),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "max_positions": ("max_position_embeddings", 2048),
}
_CLIP_FIELDS: FieldTable = {
    "hidden_size": ("hidden_size", 768),
    "intermediate_size": ("intermediate_size", 3072),
    "heads": ("num_attention_heads", 12),
    "layers": ("num_hidden_layers", 12),
    "norm_eps": ("layer_norm_eps", 1e-5),
    "patch_size": ("patch_size", 32),
    "tile_size": ("image_size", 224),
}
_LLAMA_FIXED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}
_ROPE_FIELDS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_positions": "original_max_position_embeddings",
}


def read_fields(section: Settings, table: FieldTable) -> Settings:
    fields = {}
    for field, (key, default) in table.items():
        value = default if section.get(key) is None else section[key]
        fields[field] = tuple(value) if isinstance(default, tuple) else value
    return fields


def check_fixed(config: Settings, fixed: Mapping[str, Settings]) -> None:
    """Raise if a setting differs from its only supported value. Section "" is the top level."""
    for section, settings in fixed.items():
        own, prefix = (config.get(section) or {}, f"{section}.") if section else (config, "")
        for key, value in settings.items():
            stated = own.get(key, value)
            if stated != value and (stated is not None or value):  # null counts as false
                raise ValueError(f"{prefix}{key} is {stated!r}, and only {value!r} is supported")


def read_llama(config: Settings) -> TextSpec:
    """Read a text_config that describes a plain Llama."""
    check_fixed(config, {"text_config": _LLAMA_FIXED})
    stated = config["text_config"]
    sizes = read_fields(stated, _LLAMA_FIELDS)
    sizes["kv_heads"] = sizes["kv_heads"] or sizes["heads"]
    text = TextSpec(**sizes, **read_rope(stated, 10000.0))
    if stated.get("head_dim") not in (None, text.head_dim):
        raise ValueError("text_config.head_dim is not hidden_size over num_attention_heads")
    return text


def text_fields(**defaults: Any) -> FieldTable:
    """The sizes of a decoder with its own head_dim. `defaults` replace Llama's."""
    keys = {"head_dim": ("head_dim", None), **_LLAMA_FIELDS}
    return {name: (key, defaults.get(name, default)) for name, (key, default) in keys.items()}


def vit_fields(**defaults: Any) -> FieldTable:
    """The sizes of CLIP or SigLIP. `defaults` replace CLIP's."""
    return {name: (key, defaults.get(name, usual)) for name, (key, usual) in _CLIP_FIELDS.items()}


def rope_parameters(text: Settings) -> Settings:
    """From a config of transformers 4 or 5."""
    return text.get("rope_scaling") or text.get("rope_parameters") or {}


def read_rope(text: Settings, default_theta: float) -> Settings:
    """TextSpec's rope_theta and rope_scaling."""
    rope = rope_parameters(text)
    theta = rope.get("rope_theta") or text.get("rope_theta") or default_theta
    kind, scaling = rope.get("rope_type", rope.get("type", "default")), None
    if kind == "llama3":
        scaling = RopeScaling(**{field: rope[key] for field, key in _ROPE_FIELDS.items()})
    elif kind != "default":
        raise ValueError(f"rope_type is {kind!r}, and only 'llama3' and 'default' are supported")
    return {"rope_theta": float(theta), "rope_scaling": scaling}


def rope_settings(text: TextSpec) -> Settings:
    """The rope keys of both transformers 4 and 5."""
    rope: Settings = {"rope_type": "default"}
    if scaling := text.rope_scaling:
        rope = {key: getattr(scaling, field) for field, key in _ROPE_FIELDS.items()}
        rope["rope_type"] = "llama3"
    theta = {"rope_theta": text.rope_theta}
    # transformers 4's Mllama reads rope_scaling["rope_type"] even when nothing is scaled.
    return {**theta, "rope_scaling": rope, "rope_parameters": rope | theta}


def with_dtype(config: Settings, dtype: torch.dtype) -> Settings:
    stated = dict.fromkeys(("torch_dtype", "dtype"), str(dtype).removeprefix("torch."))
    sections = {
        name: section | {key: value for key, value in stated.items() if key in section}
        for name in ("text_config", "vision_config")
        if (section := config.get(name))
    }
    return config | stated | sections


def read_numerics(config: Settings) -> Numerics:
    numerics: Numerics = config.get(OWN_KEY, {}).get("numerics", "transformers")
    return numerics


def record_numerics(config: Settings, numerics: Numerics) -> None:
    config.pop(OWN_KEY, None)
    if numerics != "transformers":
        config[OWN_KEY] = {"numerics": numerics}
