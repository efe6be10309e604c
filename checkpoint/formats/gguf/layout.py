"""Describes a GGUF file's metadata and tensors, and builds that description for a decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint.assets.bundle import GENERATION_FILE, Assets
from checkpoint.formats.gguf.tokenizer import ChatTokens, vocabulary_settings
from checkpoint.keys import KeyTable, layer_keys, renamed
from checkpoint.spec import ModelSpec, RopeScaling, TextSpec

DECODER_FILE, ENCODER_FILE = "model.gguf", "mmproj.gguf"
ATTENTION_KEYS: KeyTable = {
    "attn.q_proj": "attn_q",
    "attn.k_proj": "attn_k",
    "attn.v_proj": "attn_v",
}
LLAMA_LAYER: KeyTable = {
    **ATTENTION_KEYS,
    "attn.output_proj": "attn_output",
    "mlp.w1": "ffn_gate",
    "mlp.w2": "ffn_down",
    "mlp.w3": "ffn_up",
    "sa_norm.scale": "attn_norm.weight",
    "mlp_norm.scale": "ffn_norm.weight",
}
_OUTSIDE_LAYERS: KeyTable = {
    "decoder.tok_embeddings": "token_embd",
    "decoder.norm.scale": "output_norm.weight",
    "decoder.output": "output",
}


class Stored(NamedTuple):
    key: str
    rotary_heads: int = 0  # if set, rows are permuted per head for llama.cpp's interleaved rope
    is_fp32: bool = False  # 1-D tensors always are, since llama.cpp adds and scales only in fp32
    # An fp32 tensor is stored as (value + offset) * factor.
    offset: float = 0
    factor: float = 1


@dataclass(frozen=True)
class Layout:
    architecture: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, Stored]  # by parameter name
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # by GGUF key


def decoder_settings(
    architecture: str,
    spec: ModelSpec,
    assets: Assets,
    chat: ChatTokens,
    more_sizes: Mapping[str, Any],
) -> dict[str, Any]:
    text = spec.text
    sizes = {
        "vocab_size": text.vocab_size,
        "context_length": text.max_positions,
        "embedding_length": text.hidden_size,
        "feed_forward_length": text.intermediate_size,
        "block_count": text.layers,
        "attention.head_count": text.heads,
        "attention.head_count_kv": text.kv_heads,
        "attention.key_length": text.head_dim,
        "attention.value_length": text.head_dim,
        "attention.layer_norm_rms_epsilon": float(text.norm_eps),
        "rope.dimension_count": text.head_dim,
        "rope.freq_base": float(text.rope_theta),
        **more_sizes,
    }
    return (
        {f"{architecture}.{key}": size for key, size in sizes.items()}
        | vocabulary_settings(assets, text.vocab_size, spec.image_token_id, chat)
        | {"general.sampling.temp": _temperature(assets)}
    )


def decoder_key(name: str, layer: KeyTable) -> str:
    return renamed(name, {**_OUTSIDE_LAYERS, **layer_keys("decoder.layers", "blk", layer)})


def llama_layout(spec: ModelSpec, names: Iterable[str], assets: Assets, chat: ChatTokens) -> Layout:
    text, scaling = spec.text, spec.text.rope_scaling
    heads = {"attn.q_proj.weight": text.heads, "attn.k_proj.weight": text.kv_heads}
    return Layout(
        "llama",
        decoder_settings("llama", spec, assets, chat, {}),
        {
            name: Stored(decoder_key(name, LLAMA_LAYER), heads.get(name.split(".", 3)[-1], 0))
            for name in names
            if name.startswith("decoder.")
        },
        {"rope_freqs.weight": _rope_divisors(text, scaling)} if scaling else {},
    )


def _temperature(assets: Assets) -> float:
    """The temperature that transformers would use. Without one, llama.cpp samples at 0.8."""
    stated = assets.settings(GENERATION_FILE)
    return float(stated.get("temperature", 1) if stated.get("do_sample") else 0)


def _rope_divisors(text: TextSpec, scaling: RopeScaling) -> torch.Tensor:
    """Llama 3's rope scaling, as one divisor per frequency."""
    frequencies = text.rope_theta ** -(torch.arange(0, text.head_dim, 2) / text.head_dim)
    kept = scaling.share_kept(frequencies)
    divisors: torch.Tensor = 1 / (kept + (1 - kept) / scaling.factor)
    return divisors
