"""torchtune's key for each tensor, as its state_dict spells it."""

from checkpoint.formats.key_table import KeyTable, renamed
from checkpoint.formats.native import self_layers_before
from checkpoint.spec import ModelSpec

_POSITIONS = "encoder.clip.token_pos_embedding"
_OUTSIDE_DECODER_LAYERS: KeyTable = {
    "encoder": "encoder.clip",
    "encoder.class_embedding": "encoder.clip.cls_token_embedding.weight",
    "encoder.positions.local": f"{_POSITIONS}.local_token_positional_embedding",
    "encoder.positions.tiled": f"{_POSITIONS}.global_token_positional_embedding",
    "encoder.positions.gate": f"{_POSITIONS}.gate",
    "encoder.pre_tile.table": "encoder.clip.pre_tile_pos_embed.embedding",
    "encoder.pre_tile.gate": "encoder.clip.pre_tile_pos_embed.gate",
    "encoder.post_tile.table": "encoder.clip.post_tile_pos_embed.embedding",
    "encoder.post_tile.gate": "encoder.clip.post_tile_pos_embed.gate",
    "encoder.global_layers": "encoder.projection.layers",
    "projector": "encoder.projection.output",
    "decoder": "decoder",
    "decoder.added_tokens": "decoder.tok_embeddings.fusion_embedding",
}


def torchtune_key(name: str, spec: ModelSpec) -> str:
    if not name.startswith("decoder.layers."):
        return renamed(name, _OUTSIDE_DECODER_LAYERS)
    _, _, number, rest = name.split(".", 3)
    index, text = int(number), spec.text
    host = self_layers_before(index, text)
    if index not in text.cross_layers:
        return f"decoder.layers.{host}.{rest}"
    # torchtune allows one cross layer before each self layer. Any further ones are numbered.
    earlier = sum(self_layers_before(i, text) == host for i in text.cross_layers if i < index)
    return f"decoder.layers.{host}.fusion_layer{earlier or ''}.{rest}"
