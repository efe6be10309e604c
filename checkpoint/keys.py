"""The names of a model's tensors, and the key tables that map them to a format's keys."""

import re
from collections.abc import Container, Mapping

KeyTable = Mapping[str, str]

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
EMBEDDING, HEAD = "decoder.tok_embeddings.weight", "decoder.output.weight"
POSITIONS = "encoder.positions"
# The prefix of weights that the model never uses. They are exported unchanged, and never trained.
UNUSED = "encoder.unused"
# The keys of transformers' Llama.
LLAMA_MLP_KEYS: KeyTable = {
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
    "mlp_norm.scale": "post_attention_layernorm.weight",
}
LLAMA_LAYER_KEYS: KeyTable = {
    "attn.output_proj": "self_attn.o_proj",
    "attn": "self_attn",
    "sa_norm.scale": "input_layernorm.weight",
    **LLAMA_MLP_KEYS,
}
QK_NORM_KEYS: KeyTable = {
    "attn.q_norm.scale": "self_attn.q_norm.weight",
    "attn.k_norm.scale": "self_attn.k_norm.weight",
}
# The keys of transformers' CLIP and SigLIP.
VIT_LAYER_KEYS: KeyTable = {
    "attn.output_proj": "self_attn.out_proj",
    "attn": "self_attn",
    "mlp.w1": "mlp.fc1",
    "mlp.w2": "mlp.fc2",
    "sa_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
}


def layer_keys(ours: str, theirs: str, layer: KeyTable) -> KeyTable:
    """The key table of a stack of layers, from that of one layer."""
    return {f"{ours}.*.{name}": f"{theirs}.*.{key}" for name, key in layer.items()}


def matching_prefix(name: str, patterns: Container[str]) -> str:
    """The longest pattern that `name` starts with, where * stands for a layer's number."""
    prefix = _LAYER_NUMBER.sub("*", name)
    while prefix not in patterns:
        if not prefix:
            raise KeyError(name)
        prefix = prefix.rpartition(".")[0]
    return prefix


def renamed(name: str, table: KeyTable) -> str:
    """Replace the longest prefix that the table lists."""
    prefix = matching_prefix(name, table)
    parts, length = name.split("."), prefix.count(".") + 1
    numbers = (part for part in parts if part.isdigit())
    return ".".join([re.sub(r"\*", lambda _: next(numbers), table[prefix]), *parts[length:]])


def siglip_keys(prefix: str) -> KeyTable:
    return {
        "encoder.conv": f"{prefix}.embeddings.patch_embedding",
        POSITIONS: f"{prefix}.embeddings.position_embedding.weight",
        **layer_keys("encoder.layers", f"{prefix}.encoder.layers", VIT_LAYER_KEYS),
        "encoder.ln_post": f"{prefix}.post_layernorm",
    }


def decoder_keys(prefix: str, head: str, layer: KeyTable = LLAMA_LAYER_KEYS) -> KeyTable:
    return {
        "decoder.tok_embeddings": f"{prefix}.embed_tokens",
        **layer_keys("decoder.layers", f"{prefix}.layers", layer),
        "decoder.norm.scale": f"{prefix}.norm.weight",
        "decoder.output": head,
    }
