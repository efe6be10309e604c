"""Idefics3 as the two GGUF files that llama.cpp serves."""

from collections.abc import Collection

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.gguf.layout import (
    ATTENTION_KEYS,
    DECODER_FILE,
    ENCODER_FILE,
    Layout,
    Stored,
    decoder_layout,
)
from checkpoint.keys import KeyTable, layer_keys, renamed
from tiletune.data.images import pixel_statistics
from tiletune.models.idefics3.config import Idefics3Spec
from tiletune.models.idefics3.llama_cpp import longest_edge

# llama.cpp looks each up as one token. The last is two newlines, as the vocabulary spells them.
_AROUND_IMAGES = ("<fake_token_around_image>", "<global-img>", "\u010a\u010a")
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
    "encoder.positions": "v.position_embd.weight",
    "encoder.ln_post": "v.post_ln",
    "projector": "mm.model.fc",
    **layer_keys("encoder.layers", "v.blk", _LAYER),
}
_IN_FP32 = ("encoder.conv", "encoder.positions")


def gguf_layouts(spec: Idefics3Spec, names: Collection[str], assets: Assets) -> dict[str, Layout]:
    vision, (factor, mean, std) = spec.vision, pixel_statistics(assets.image_settings())
    decoder = [name for name in names if name.startswith("decoder.")]
    sizes = {
        "image_size": vision.tile_size,
        "preproc_image_size": longest_edge(spec),
        "patch_size": vision.patch_size,
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "block_count": vision.layers,
        "attention.head_count": vision.heads,
        "attention.layer_norm_epsilon": float(vision.norm_eps),
        "projection_dim": spec.text.hidden_size,
        "projector.scale_factor": vision.scale_factor,
        # llama.cpp always divides by 255 first, so any other factor goes into these two.
        "image_mean": [each / (255 * factor) for each in mean],
        "image_std": [each / (255 * factor) for each in std],
    }
    settings = {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": size for key, size in sizes.items()},
    }
    encoder = {
        n: Stored(renamed(n, _KEYS), is_fp32=n.startswith(_IN_FP32))
        for n in names
        if n not in decoder
    }
    text = decoder_layout(spec.text, decoder, assets, spec.image_token_id, "<end_of_utterance>")
    for token in _AROUND_IMAGES:
        if token not in text.settings["tokenizer.ggml.tokens"]:
            raise CheckpointError(
                f"The tokenizer in {assets.origin} has no token {token}, without which llama.cpp "
                "fails on every image. Use --to hf, and serve it with another runtime."
            )
    return {DECODER_FILE: text, ENCODER_FILE: Layout("clip", settings, encoder)}
