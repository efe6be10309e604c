"""Meta's key for each tensor, and the dim along which its shards cut it."""

from checkpoint.families.mllama.spec import MllamaSpec
from checkpoint.formats.key_table import KeyTable, renamed
from checkpoint.formats.native.conventions import self_layers_before

_ENCODER = "vision_model.vision_encoder"
_PROJECTIONS = {"q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "output_proj": "wo"}
_VISION_BLOCK: KeyTable = {
    **{f"attn.{ours}": f"attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "mlp.w1": "mlp.c_fc",
    "mlp.w2": "mlp.c_proj",
    "sa_norm": "ln_1",
    "mlp_norm": "ln_2",
    "sa_scale.scale": "gate_attn",
    "mlp_scale.scale": "gate_ffn",
}
_TEXT_LAYER: KeyTable = {
    **{f"attn.{ours}": f"attention.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "attn.q_norm.scale": "attention.q_norm.weight",
    "attn.k_norm.scale": "attention.k_norm.weight",
    "mlp": "feed_forward",
    "sa_norm.scale": "attention_norm.weight",
    "ca_norm.scale": "attention_norm.weight",
    "mlp_norm.scale": "ffn_norm.weight",
    "ca_scale.scale": "gate_attn",
    "mlp_scale.scale": "gate_ffwd",
}
_OUTSIDE_LAYERS: KeyTable = {
    "encoder": _ENCODER,
    "encoder.conv": f"{_ENCODER}.conv1._linear",
    "encoder.positions.local": f"{_ENCODER}.positional_embedding",
    "encoder.positions.tiled": f"{_ENCODER}.gated_positional_embedding",
    "encoder.positions.gate": f"{_ENCODER}.gated_positional_embedding_gate",
    "encoder.pre_tile.table": f"{_ENCODER}.pre_tile_pos_embed.embedding",
    "encoder.pre_tile.gate": f"{_ENCODER}.pre_tile_pos_embed.gate",
    "encoder.post_tile.table": f"{_ENCODER}.post_tile_pos_embed.embedding",
    "encoder.post_tile.gate": f"{_ENCODER}.post_tile_pos_embed.gate",
    "projector": "vision_model.vision_projection",
    "decoder": "text_model",
    "decoder.added_tokens": "text_model.learnable_embedding",
    "decoder.norm.scale": "text_model.norm.weight",
}
_CUT_BY_ROWS = {
    *("wq", "wk", "wv", "w1", "w3", "c_fc", "_linear", "vision_projection"),
    *("tok_embeddings", "learnable_embedding", "output"),
}
_CUT_BY_COLUMNS = {"wo", "w2", "c_proj"}


def meta_key(name: str, spec: MllamaSpec) -> str:
    match name.split(".", 3):
        case ["encoder", "layers" | "global_layers" as stack, index, rest]:
            tower = stack.replace("layers", "transformer")
            return f"{_ENCODER}.{tower}.resblocks.{index}.{renamed(rest, _VISION_BLOCK)}"
        case ["decoder", "layers", index, rest]:
            earlier = self_layers_before(int(index), spec.text)
            layer = f"layers.{earlier}"
            if int(index) in spec.text.cross_layers:
                layer = f"cross_attention_layers.{int(index) - earlier}"
            return f"text_model.{layer}.{renamed(rest, _TEXT_LAYER)}"
    return renamed(name, _OUTSIDE_LAYERS)


def shard_dim(key: str) -> int | None:
    """None if every shard holds the whole tensor."""
    *_, module, parameter = key.split(".")
    if module in _CUT_BY_ROWS:
        return 0
    return 1 if module in _CUT_BY_COLUMNS and parameter == "weight" else None
