"""The names of Mllama's tensors, and Hugging Face's key for each.

These are the parameter names of tiletune's model, and every format maps to and from them.
Decoder layers are numbered, and q and k rows ordered, as in Hugging Face.
"""

from checkpoint.keys import LLAMA_LAYER_KEYS, LLAMA_MLP_KEYS, KeyTable, layer_keys

LOCAL_TABLE = "encoder.positions.local"
TILED_TABLE = "encoder.positions.tiled"
PRE_TILE_TABLE = "encoder.pre_tile.table"
POST_TILE_TABLE = "encoder.post_tile.table"
TILE_TABLES = (TILED_TABLE, PRE_TILE_TABLE, POST_TILE_TABLE)
POSITION_TABLES = (LOCAL_TABLE, *TILE_TABLES)
# PEFT saves whole modules, and each table shares one with its gate.
TABLES_AND_GATES = (
    *POSITION_TABLES,
    *(f"encoder.{module}.gate" for module in ("positions", "pre_tile", "post_tile")),
)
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
# As in Meta's release on the hub, which every version of transformers loads.
HF_KEYS: KeyTable = {
    **layer_keys("encoder.layers", "vision_model.transformer.layers", _VISION_BLOCK),
    **layer_keys("encoder.global_layers", "vision_model.global_transformer.layers", _VISION_BLOCK),
    **layer_keys("decoder.layers", "language_model.model.layers", LLAMA_LAYER_KEYS),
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
CROSS_KEYS = layer_keys("decoder.layers", "language_model.model.layers", _CROSS_LAYER)
# From those keys to the state dict of transformers 4.52 and later.
IN_MODULES: KeyTable = {
    "language_model.model": "model.language_model",
    "language_model.lm_head": "lm_head",
    "vision_model": "model.vision_model",
    "multi_modal_projector": "model.multi_modal_projector",
}
