"""Hugging Face's key for each tensor."""

from checkpoint.families.layers import LLAMA_LAYER_KEYS, LLAMA_MLP_KEYS
from checkpoint.families.mllama.spec import MllamaSpec
from checkpoint.formats.key_table import KeyTable, renamed

_VISION_BLOCK: KeyTable = {
    "attn.output_proj": "self_attn.o_proj",
    "attn": "self_attn",
    "mlp.w1": "mlp.fc1",
    "mlp.w2": "mlp.fc2",
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "sa_scale.scale": "gate_attn",
    "mlp_scale.scale": "gate_ffn",
}
_CROSS_LAYER: KeyTable = {
    "attn.output_proj": "cross_attn.o_proj",
    "attn.q_norm.scale": "cross_attn.q_norm.weight",
    "attn.k_norm.scale": "cross_attn.k_norm.weight",
    "attn": "cross_attn",
    "ca_norm.scale": "input_layernorm.weight",
    "ca_scale.scale": "cross_attn_attn_gate",
    "mlp_scale.scale": "cross_attn_mlp_gate",
    **LLAMA_MLP_KEYS,
}
_OUTSIDE_LAYERS: KeyTable = {
    "encoder.class_embedding": "vision_model.class_embedding",
    "encoder.conv": "vision_model.patch_embedding",
    "encoder.positions.local": "vision_model.gated_positional_embedding.embedding",
    "encoder.positions.tiled": "vision_model.gated_positional_embedding.tile_embedding.weight",
    "encoder.positions.gate": "vision_model.gated_positional_embedding.gate",
    "encoder.pre_tile.table": "vision_model.pre_tile_positional_embedding.embedding.weight",
    "encoder.pre_tile.gate": "vision_model.pre_tile_positional_embedding.gate",
    "encoder.post_tile.table": "vision_model.post_tile_positional_embedding.embedding.weight",
    "encoder.post_tile.gate": "vision_model.post_tile_positional_embedding.gate",
    "encoder.ln_pre": "vision_model.layernorm_pre",
    "encoder.ln_post": "vision_model.layernorm_post",
    "projector": "multi_modal_projector",
    "decoder.tok_embeddings": "language_model.model.embed_tokens",
    "decoder.norm.scale": "language_model.model.norm.weight",
    "decoder.output": "language_model.lm_head",
}
_RELEASED_TO_NEWER: KeyTable = {
    "language_model.model": "model.language_model",
    "language_model.lm_head": "lm_head",
    "vision_model": "model.vision_model",
    "multi_modal_projector": "model.multi_modal_projector",
}


def released_key(name: str, spec: MllamaSpec) -> str:
    """The key in Meta's release on the hub, which every version of transformers loads."""
    match name.split(".", 3):
        case ["encoder", "layers", index, rest]:
            return f"vision_model.transformer.layers.{index}.{renamed(rest, _VISION_BLOCK)}"
        case ["encoder", "global_layers", index, rest]:
            return f"vision_model.global_transformer.layers.{index}.{renamed(rest, _VISION_BLOCK)}"
        case ["decoder", "layers", index, rest]:
            table = _CROSS_LAYER if int(index) in spec.text.cross_layers else LLAMA_LAYER_KEYS
            return f"language_model.model.layers.{index}.{renamed(rest, table)}"
    return renamed(name, _OUTSIDE_LAYERS)


def newer_key(name: str, spec: MllamaSpec) -> str:
    """The key in the state dict of transformers 4.52 and later."""
    return renamed(released_key(name, spec), _RELEASED_TO_NEWER)
