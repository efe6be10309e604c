"""Gemma 3 as the two GGUF files that llama.cpp serves."""

from collections.abc import Collection

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.gguf.layout import (
    DECODER_FILE,
    ENCODER_FILE,
    LLAMA_LAYER,
    Layout,
    Stored,
    decoder_key,
    decoder_settings,
)
from checkpoint.formats.gguf.siglip import siglip_layout
from checkpoint.formats.gguf.tokenizer import ChatTokens
from checkpoint.keys import KeyTable
from tiletune.data.images import pixel_statistics
from tiletune.models.gemma3.config import Gemma3Spec, Gemma3Text, periodic_sliding_layers

_CHAT = ChatTokens("<end_of_turn>", "<start_of_image>", around_image="\n\n")
_LAYER: KeyTable = {
    **LLAMA_LAYER,
    "attn.q_norm.scale": "attn_q_norm.weight",
    "attn.k_norm.scale": "attn_k_norm.weight",
    "sa_scale.scale": "post_attention_norm.weight",
    "mlp_scale.scale": "post_ffw_norm.weight",
}
_PROJECTOR = {
    "projector.norm.scale": Stored("mm.soft_emb_norm.weight", offset=1),
    # llama.cpp transposes it, which it cannot do to quantized blocks.
    "projector.projection": Stored("mm.input_projection.weight", is_fp32=True),
}
_LAYERS_OF_27B = 62


def gguf_layouts(spec: Gemma3Spec, names: Collection[str], assets: Assets) -> dict[str, Layout]:
    text = spec.text
    sizes = {
        "attention.sliding_window": text.sliding_window if text.sliding_layers else 0,
        "attention.sliding_window_pattern": _sliding_window_pattern(text),
        "rope.freq_base_swa": text.sliding_rope_theta,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": text.rope_factor,
    }
    settings = decoder_settings("gemma3", spec, assets, _CHAT, sizes)
    decoder = {name: _stored(name, text) for name in names if name.startswith("decoder.")}
    statistics = pixel_statistics(assets.image_settings())
    return {
        DECODER_FILE: Layout("gemma3", settings, decoder),
        ENCODER_FILE: siglip_layout(spec, names, statistics, "gemma3", _PROJECTOR),
    }


def _stored(name: str, text: Gemma3Text) -> Stored:
    stored = Stored(decoder_key(name, _LAYER), offset=1 if name.endswith(".scale") else 0)
    if not name.endswith("q_norm.scale"):
        return stored
    # llama.cpp assumes a query_pre_attn_scalar. The queries' norm makes up for any other.
    assumed = text.hidden_size // text.heads if text.layers == _LAYERS_OF_27B else text.head_dim
    return stored._replace(factor=(assumed / text.query_pre_attn_scalar) ** 0.5)


def _sliding_window_pattern(text: Gemma3Text) -> int:
    for period in range(1, text.layers + 1):
        if text.sliding_layers == periodic_sliding_layers(text.layers, period):
            return period
    raise CheckpointError(
        "layer_types does not give full attention to every nth layer and no other, which "
        "llama.cpp b9222 needs. Use --to hf, and serve it with another runtime."
    )
