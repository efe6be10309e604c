"""Gemma 3's sizes, read from and written to config.json and the processor's files."""

from dataclasses import dataclass
from math import isqrt
from typing import Self

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.hf.config import (
    Settings,
    check_fixed,
    read_fields,
    read_numerics,
    record_numerics,
    text_fields,
    vit_fields,
)
from checkpoint.spec import InlineSpec, MergingVision, TextSpec
from checkpoint.storage.files import interpreting

IMAGE_SETTINGS: Settings = {
    "image_processor_type": "Gemma3ImageProcessor",
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "resample": 2,
}
_TEXT_FIELDS = {
    **text_fields(
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        layers=26,
        heads=8,
        kv_heads=4,
        head_dim=256,
        max_positions=131072,
    ),
    "query_pre_attn_scalar": ("query_pre_attn_scalar", 256),
    "sliding_window": ("sliding_window", 4096),
}
_VISION_FIELDS = vit_fields(norm_eps=1e-6, patch_size=16)
_FIXED: dict[str, Settings] = {
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attention_dropout": 0,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_act": "gelu_pytorch_tanh",
        "num_channels": 3,
        "attention_dropout": 0,
        "vision_use_head": False,
    },
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _released(**text: int) -> Settings:
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    vision |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}
    return {
        "model_type": "gemma3",
        "text_config": {"sliding_window": 1024, **rope, **text},
        "vision_config": vision | {"vision_use_head": False},
    }


RELEASES = {
    "google/gemma-3-4b-it": _released(
        hidden_size=2560, intermediate_size=10240, num_hidden_layers=34
    ),
    "google/gemma-3-12b-it": _released(
        hidden_size=3840,
        intermediate_size=15360,
        num_hidden_layers=48,
        num_attention_heads=16,
        num_key_value_heads=8,
    ),
    "google/gemma-3-27b-it": _released(
        hidden_size=5376,
        intermediate_size=21504,
        num_hidden_layers=62,
        num_attention_heads=32,
        num_key_value_heads=16,
        head_dim=128,
        query_pre_attn_scalar=168,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Gemma3Text(TextSpec):
    """rope_theta and rope_factor are those of the layers without a sliding window."""

    has_qk_norm = has_post_norms = has_bidirectional_images = True

    head_dim: int = 256
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int = 4096
    query_pre_attn_scalar: float  # the scores are divided by its square root
    rope_factor: float  # of linear scaling
    sliding_rope_theta: float


@dataclass(frozen=True)
class Gemma3Vision(MergingVision):
    def resized(self, tile_size: int, max_tiles: int) -> Self:
        if max_tiles != 1:
            raise CheckpointError(
                f"max_tiles is {max_tiles}, and Gemma 3 sees an image as one tile. "
                "Leave it at 1, and raise the tile size for more detail."
            )
        return super().resized(tile_size, max_tiles)


@dataclass(frozen=True)
class Gemma3Spec(InlineSpec):
    family = "gemma3"
    known_numerics = ("transformers", "llama.cpp", "llama.cpp-b9222")

    text: Gemma3Text
    vision: Gemma3Vision


def read_spec(config: Settings, assets: Assets) -> Gemma3Spec:
    check_fixed(config, _FIXED)
    stated = config["text_config"]
    sizes = read_fields(stated, _TEXT_FIELDS)
    text = Gemma3Text(
        **sizes, **_read_ropes(stated), sliding_layers=_sliding_layers(stated, sizes["layers"])
    )
    sizes = read_fields(config["vision_config"], _VISION_FIELDS)
    patches, tokens = (
        sizes["tile_size"] // sizes["patch_size"],
        config.get("mm_tokens_per_image", 256),
    )
    if isqrt(tokens) ** 2 != tokens or not tokens or patches % isqrt(tokens):
        raise ValueError(f"mm_tokens_per_image is {tokens}, which fits no {patches}-patch square")
    vision = Gemma3Vision(**sizes, max_tiles=1, scale_factor=patches // isqrt(tokens))
    check_images(assets, vision.tile_size)
    token = int(config.get("image_token_id") or config.get("image_token_index", 262144))
    tied = bool(config.get("tie_word_embeddings", stated.get("tie_word_embeddings", True)))
    return Gemma3Spec(text, vision, token, read_numerics(config), tied)


def _sliding_layers(text: Settings, layers: int) -> tuple[int, ...]:
    if not (kinds := text.get("layer_types")):
        return periodic_sliding_layers(layers, text.get("sliding_window_pattern", 6))
    if len(kinds) != layers or set(kinds) - {_SLIDING, _FULL}:
        raise ValueError(f"layer_types is not {_SLIDING} or {_FULL} for each of {layers} layers")
    return tuple(index for index, kind in enumerate(kinds) if kind == _SLIDING)


def periodic_sliding_layers(layers: int, period: int) -> tuple[int, ...]:
    return tuple(index for index in range(layers) if (index + 1) % period)


def _read_ropes(text: Settings) -> Settings:
    """transformers 5 states the rope of each type of layer, and 4 has a key for each setting."""
    by_type = text.get("rope_parameters") or {}
    if by_type.keys() - {_SLIDING, _FULL}:
        raise ValueError(f"rope_parameters is not given by layer type, as {_SLIDING} and {_FULL}")
    sliding = by_type.get(_SLIDING) or {}
    full = (by_type.get(_FULL) or {}) | (text.get("rope_scaling") or {})
    is_linear = full.get("rope_type", full.get("type")) == "linear"
    for rope in (sliding,) if is_linear else (sliding, full):
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise ValueError(
                f"rope_type is {kind!r}, and only 'default' is supported, or 'linear' for {_FULL}"
            )
    return {
        "rope_theta": float(full.get("rope_theta") or text.get("rope_theta") or 1e6),
        "rope_scaling": None,
        "rope_factor": float(full["factor"]) if is_linear else 1.0,
        "sliding_rope_theta": float(
            sliding.get("rope_theta") or text.get("rope_local_base_freq") or 1e4
        ),
    }


def check_images(assets: Assets, side: int) -> None:
    images = assets.image_settings()
    with interpreting(assets.image_settings_path()):
        check_fixed(images, {"": {"do_resize": True, "do_pan_and_scan": False}})
        if images.get("size", side) not in (side, _square(side)):
            raise ValueError(f"size is {images['size']!r}, and the position table is for {side} px")


def updated_assets(assets: Assets, spec: Gemma3Spec) -> Assets:
    vision, config = spec.vision, assets.settings("config.json")
    config["vision_config"]["image_size"] = vision.tile_size
    config["mm_tokens_per_image"] = vision.text_tokens_per_tile
    record_numerics(config, spec.numerics)
    # transformers 4 reads this from text_config, and 5 from the top level.
    for section in (config, config["text_config"]):
        section["tie_word_embeddings"] = spec.tied_head
    kind, length = (
        {"processor_class": "Gemma3Processor"},
        {"image_seq_length": vision.text_tokens_per_tile},
    )
    processor = kind | assets.settings("processor_config.json") | length
    images = kind | IMAGE_SETTINGS | assets.image_settings() | {"size": _square(vision.tile_size)}
    if "image_seq_length" in images:
        images |= length
    settings = {"config.json": config, "processor_config.json": processor}
    return assets.with_settings(settings).with_image_settings(images)


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}
