"""The names and shapes of a model's tensors.

These are the parameter names of tiletune's model, and every format maps to and from them.
Decoder layers are numbered, and q and k rows ordered, as in Hugging Face.
"""

from checkpoint.ranks.boxes import Shape
from checkpoint.spec import ADDED_TOKENS, ModelSpec, TextSpec, VisionSpec, aspect_ratios

LOCAL_TABLE = "encoder.positions.local"
TILED_TABLE = "encoder.positions.tiled"
PRE_TILE_TABLE = "encoder.pre_tile.table"
POST_TILE_TABLE = "encoder.post_tile.table"
TILE_TABLES = (TILED_TABLE, PRE_TILE_TABLE, POST_TILE_TABLE)
POSITION_TABLES = (LOCAL_TABLE, *TILE_TABLES)


def tensor_shapes(spec: ModelSpec) -> dict[str, Shape]:
    return {
        **_under("encoder", _encoder(spec.vision)),
        "projector.weight": (spec.text.width, spec.vision.output_width),
        "projector.bias": (spec.text.width,),
        **_under("decoder", _decoder(spec.text)),
    }


def _under(prefix: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _encoder(vision: VisionSpec) -> dict[str, Shape]:
    width, tiles, tokens = vision.width, vision.max_tiles, vision.tokens_per_tile
    leading = tiles if vision.table_layout == "grid" else len(aspect_ratios(tiles)) + 1
    norm: dict[str, Shape] = {"weight": (width,), "bias": (width,)}
    tile_table: dict[str, Shape] = {"table": (leading, tiles, 1, width), "gate": (1,)}
    block: dict[str, Shape] = {
        **{f"attn.{name}_proj.weight": (width, width) for name in ("q", "k", "v", "output")},
        "mlp.w1.weight": (vision.mlp_width, width),
        "mlp.w1.bias": (vision.mlp_width,),
        "mlp.w2.weight": (width, vision.mlp_width),
        "mlp.w2.bias": (width,),
        **_under("sa_norm", norm),
        **_under("mlp_norm", norm),
    }
    shapes: dict[str, Shape] = {
        "class_embedding": (width,),
        "conv.weight": (width, 3, vision.patch_size, vision.patch_size),
        "positions.local": (tokens, width),
        "positions.tiled": (leading, tiles, tokens, width),
        "positions.gate": (1,),
        **_under("pre_tile", tile_table),
        **_under("post_tile", tile_table),
        **_under("ln_pre", norm),
        **_under("ln_post", norm),
    }
    for index in range(vision.layers):
        shapes |= _under(f"layers.{index}", block)
    gated = {**block, "sa_scale.scale": (1,), "mlp_scale.scale": (1,)}
    for index in range(vision.global_layers):
        shapes |= _under(f"global_layers.{index}", gated)
    return shapes


def _decoder(text: TextSpec) -> dict[str, Shape]:
    width, kv_width = text.width, text.kv_heads * text.head_width
    common: dict[str, Shape] = {
        "attn.q_proj.weight": (width, width),
        "attn.k_proj.weight": (kv_width, width),
        "attn.v_proj.weight": (kv_width, width),
        "attn.output_proj.weight": (width, width),
        "mlp.w1.weight": (text.mlp_width, width),
        "mlp.w2.weight": (width, text.mlp_width),
        "mlp.w3.weight": (text.mlp_width, width),
        "mlp_norm.scale": (width,),
    }
    self_layer = {**common, "sa_norm.scale": (width,)}
    cross_layer = {
        **common,
        "attn.q_norm.scale": (text.head_width,),
        "attn.k_norm.scale": (text.head_width,),
        "ca_norm.scale": (width,),
        "ca_scale.scale": (1,),
        "mlp_scale.scale": (1,),
    }
    shapes: dict[str, Shape] = {"tok_embeddings.weight": (text.vocab_size + ADDED_TOKENS, width)}
    for index in range(text.layers):
        layer = cross_layer if index in text.cross_layers else self_layer
        shapes |= _under(f"layers.{index}", layer)
    return {**shapes, "norm.scale": (width,), "output.weight": (text.vocab_size, width)}
