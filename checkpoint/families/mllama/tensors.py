"""The names and shapes of Mllama's tensors.

These are the parameter names of tiletune's model, and every format maps to and from them.
Decoder layers are numbered, and q and k rows ordered, as in Hugging Face.
"""

from checkpoint.families.layers import decoder_layer_shapes, encoder_layer_shapes, under
from checkpoint.families.mllama.spec import (
    ADDED_TOKENS,
    MllamaSpec,
    MllamaText,
    MllamaVision,
    aspect_ratios,
)
from checkpoint.ranks.boxes import Shape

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


def tensor_shapes(spec: MllamaSpec) -> dict[str, Shape]:
    return {
        **under("encoder", _encoder(spec.vision)),
        "projector.weight": (spec.text.width, spec.vision.output_width),
        "projector.bias": (spec.text.width,),
        **under("decoder", _decoder(spec.text)),
    }


def _encoder(vision: MllamaVision) -> dict[str, Shape]:
    width, tiles, tokens = vision.width, vision.max_tiles, vision.tokens_per_tile
    leading = tiles if vision.table_layout == "grid" else len(aspect_ratios(tiles)) + 1
    norm: dict[str, Shape] = {"weight": (width,), "bias": (width,)}
    tile_table: dict[str, Shape] = {"table": (leading, tiles, 1, width), "gate": (1,)}
    block = encoder_layer_shapes(vision)
    shapes: dict[str, Shape] = {
        "class_embedding": (width,),
        "conv.weight": (width, 3, vision.patch_size, vision.patch_size),
        "positions.local": (tokens, width),
        "positions.tiled": (leading, tiles, tokens, width),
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
    width, self_layer = text.width, decoder_layer_shapes(text)
    common = {name: shape for name, shape in self_layer.items() if name != "sa_norm.scale"}
    cross_layer = {
        **common,
        "attn.q_norm.scale": (text.head_dim,),
        "attn.k_norm.scale": (text.head_dim,),
        "ca_norm.scale": (width,),
        "ca_scale.scale": (1,),
        "mlp_scale.scale": (1,),
    }
    shapes: dict[str, Shape] = {"tok_embeddings.weight": (text.vocab_size + ADDED_TOKENS, width)}
    for index in range(text.layers):
        layer = cross_layer if index in text.cross_layers else self_layer
        shapes |= under(f"layers.{index}", layer)
    return {**shapes, "norm.scale": (width,), "output.weight": (text.vocab_size, width)}
