"""The names of Mllama's tensors, and Hugging Face's key for each.

These are the parameter names of tiletune's model, and every format maps to and from them.
Decoder layers are numbered, and q and k rows ordered, as in Hugging Face.
"""

from checkpoint.keys import (
    LLAMA_LAYER_KEYS,
    LLAMA_MLP_KEYS,
    KeyTable,
    decoder_layer_shapes,
    encoder_layer_shapes,
    renamed,
    under,
)
from tiletune.distributed.shards import Shape
from tiletune.models.mllama.config import (
    ADDED_TOKENS,
    MllamaSpec,
    MllamaText,
    MllamaVision,
    aspect_ratios,
)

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


def tensor_shapes(spec: MllamaSpec) -> dict[str, Shape]:
    return {
        **under("encoder", _encoder(spec.vision)),
        "projector.weight": (spec.text.hidden_size, spec.vision.output_dim),
        "projector.bias": (spec.text.hidden_size,),
        **under("decoder", _decoder(spec.text)),
    }


def _encoder(vision: MllamaVision) -> dict[str, Shape]:
    hidden_size, tiles, tokens = vision.hidden_size, vision.max_tiles, vision.tokens_per_tile
    leading = tiles if vision.table_layout == "grid" else len(aspect_ratios(tiles)) + 1
    norm: dict[str, Shape] = {"weight": (hidden_size,), "bias": (hidden_size,)}
    tile_table: dict[str, Shape] = {"table": (leading, tiles, 1, hidden_size), "gate": (1,)}
    block = encoder_layer_shapes(vision)
    shapes: dict[str, Shape] = {
        "class_embedding": (hidden_size,),
        "conv.weight": (hidden_size, 3, vision.patch_size, vision.patch_size),
        "positions.local": (tokens, hidden_size),
        "positions.tiled": (leading, tiles, tokens, hidden_size),
        "positions.gate": (1,),
        **under("pre_tile", tile_table),
        **under("post_tile", tile_table),
        **under("ln_pre", norm),
        **under("ln_post", norm),
    }
    for index in range(vision.layers):
        shapes |= under(f"layers.{index}", block)
    gated = {**block, "sa_scale.scale": (1,), "mlp_scale.scale": (1,)}
    for index in range(vision.global_layers):
        shapes |= under(f"global_layers.{index}", gated)
    return shapes


def _decoder(text: MllamaText) -> dict[str, Shape]:
    hidden_size, self_layer = text.hidden_size, decoder_layer_shapes(text)
    common = {name: shape for name, shape in self_layer.items() if name != "sa_norm.scale"}
    cross_layer = {
        **common,
        "attn.q_norm.scale": (text.head_dim,),
        "attn.k_norm.scale": (text.head_dim,),
        "ca_norm.scale": (hidden_size,),
        "ca_scale.scale": (1,),
        "mlp_scale.scale": (1,),
    }
    shapes: dict[str, Shape] = {
        "tok_embeddings.weight": (text.vocab_size + ADDED_TOKENS, hidden_size)
    }
    for index in range(text.layers):
        layer = cross_layer if index in text.cross_layers else self_layer
        shapes |= under(f"layers.{index}", layer)
    return {**shapes, "norm.scale": (hidden_size,), "output.weight": (text.vocab_size, hidden_size)}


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
