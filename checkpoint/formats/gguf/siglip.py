"""Describes the GGUF file of a SigLIP encoder and its projector."""

from collections.abc import Iterable, Mapping
from typing import Any

from checkpoint.errors import CheckpointError
from checkpoint.formats.gguf.layout import ATTENTION_KEYS, Layout, Stored
from checkpoint.keys import POSITIONS, KeyTable, layer_keys, renamed
from checkpoint.spec import ModelSpec

_LAYER: KeyTable = {
    **ATTENTION_KEYS,
    "attn.output_proj": "attn_out",
    "mlp.w1": "ffn_up",
    "mlp.w2": "ffn_down",
    "sa_norm": "ln1",
    "mlp_norm": "ln2",
}
_KEYS: KeyTable = {
    "encoder.conv": "v.patch_embd",
    POSITIONS: "v.position_embd.weight",
    "encoder.ln_post": "v.post_ln",
    **layer_keys("encoder.layers", "v.blk", _LAYER),
}
_IN_FP32 = ("encoder.conv", POSITIONS)


def siglip_layout(
    spec: ModelSpec,
    names: Iterable[str],
    pixel_statistics: tuple[float, list[float], list[float]],
    projector_type: str,
    projector: Mapping[str, Stored],
    **more_sizes: Any,
) -> Layout:
    vision, (factor, mean, std) = spec.vision, pixel_statistics
    if vision.intermediate_size == vision.hidden_size:
        raise CheckpointError(
            "The vision encoder's intermediate_size equals its hidden_size, so llama.cpp would "
            "swap the two layers of each MLP. Use --to hf, and serve it with another runtime."
        )
    sizes = {
        "image_size": vision.tile_size,
        "patch_size": vision.patch_size,
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "block_count": vision.layers,
        "attention.head_count": vision.heads,
        "attention.layer_norm_epsilon": float(vision.norm_eps),
        "projection_dim": spec.text.hidden_size,
        "projector.scale_factor": spec.scale_factor,
        # llama.cpp always divides by 255 first, so any other factor goes into these two.
        "image_mean": [each / (255 * factor) for each in mean],
        "image_std": [each / (255 * factor) for each in std],
        **more_sizes,
    }
    settings = {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector_type,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": size for key, size in sizes.items()},
    }
    encoder = {
        name: Stored(renamed(name, _KEYS), is_fp32=name.startswith(_IN_FP32))
        for name in names
        if name.startswith("encoder.")
    }
    return Layout("clip", settings, {**encoder, **projector})
