"""The names of a model's tensors, and the key tables that map them to a format's keys.

Their order is part of a model's fingerprint.
"""

from collections.abc import Mapping

from checkpoint.spec import ModelSpec, TextSpec, VisionSpec
from tiletune.distributed.shards import Shape

KeyTable = Mapping[str, str]
EMBEDDING, HEAD = "decoder.tok_embeddings.weight", "decoder.output.weight"
# Holds what a checkpoint has and its model never runs. It is carried along, and never trains.
UNUSED = "encoder.unused"
# What Hugging Face's Llama calls them.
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
# And its CLIP and SigLIP.
VIT_LAYER_KEYS: KeyTable = {
    "attn.output_proj": "self_attn.out_proj",
    "attn": "self_attn",
    "mlp.w1": "mlp.fc1",
    "mlp.w2": "mlp.fc2",
    "sa_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
}


def renamed(name: str, table: KeyTable) -> str:
    """Replace the longest run of leading parts that the table lists."""
    prefix = name
    while prefix not in table:
        if not prefix:
            raise KeyError(name)
        prefix = prefix.rpartition(".")[0]
    return table[prefix] + name[len(prefix) :]


def under(prefix: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def encoder_layer_shapes(vision: VisionSpec, *, attention_bias: bool = False) -> dict[str, Shape]:
    hidden_size = vision.hidden_size
    norm: dict[str, Shape] = {"weight": (hidden_size,), "bias": (hidden_size,)}
    projections = [f"attn.{name}_proj" for name in ("q", "k", "v", "output")]
    return {
        **{f"{name}.weight": (hidden_size, hidden_size) for name in projections},
        **{f"{name}.bias": (hidden_size,) for name in projections if attention_bias},
        "mlp.w1.weight": (vision.intermediate_size, hidden_size),
        "mlp.w1.bias": (vision.intermediate_size,),
        "mlp.w2.weight": (hidden_size, vision.intermediate_size),
        "mlp.w2.bias": (hidden_size,),
        **under("sa_norm", norm),
        **under("mlp_norm", norm),
    }


def decoder_layer_shapes(text: TextSpec) -> dict[str, Shape]:
    hidden_size, kv_dim = text.hidden_size, text.kv_heads * text.head_dim
    return {
        "attn.q_proj.weight": (hidden_size, hidden_size),
        "attn.k_proj.weight": (kv_dim, hidden_size),
        "attn.v_proj.weight": (kv_dim, hidden_size),
        "attn.output_proj.weight": (hidden_size, hidden_size),
        "mlp.w1.weight": (text.intermediate_size, hidden_size),
        "mlp.w2.weight": (hidden_size, text.intermediate_size),
        "mlp.w3.weight": (text.intermediate_size, hidden_size),
        "mlp_norm.scale": (hidden_size,),
        "sa_norm.scale": (hidden_size,),
    }


def llama_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """A whole decoder with no cross layers."""
    text = spec.text
    shapes: dict[str, Shape] = {EMBEDDING: (text.vocab_size, text.hidden_size)}
    for index in range(text.layers):
        shapes |= under(f"decoder.layers.{index}", decoder_layer_shapes(text))
    shapes["decoder.norm.scale"] = (text.hidden_size,)
    return shapes if spec.tied_head else shapes | {HEAD: shapes[EMBEDDING]}
