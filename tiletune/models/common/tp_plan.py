"""A family's tensor-parallel plan, as data. distributed/tensor_parallel.py applies it."""

from collections.abc import Mapping
from typing import Literal

Style = Literal[
    "colwise",  # a linear layer whose outputs are split over the ranks
    "rowwise",  # a linear layer whose inputs are split. Its parent's output is all-reduced
    "colwise_gather",  # colwise, with the outputs all-gathered
    "packed_colwise",  # q, k and v in one layer. It is replicated, and each rank uses its heads
    "per_head",  # replicated, but applied to this rank's heads only, such as QK norm
    "vocab",  # the embedding or the LM head, split by token
    "replicate",  # whole on every rank, and applied to whole activations
]
# By module or parameter name, with * for a layer's number. Every parameter must be covered.
TpPlan = Mapping[str, Style]

DECODER_PLAN: TpPlan = {
    "decoder.tok_embeddings": "vocab",
    "decoder.norm": "replicate",
    "decoder.output": "vocab",
}
_BLOCK_PLAN: TpPlan = {
    **dict.fromkeys(("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.w1", "mlp.w3"), "colwise"),
    "attn.qkv": "packed_colwise",
    **dict.fromkeys(("attn.output_proj", "mlp.w2"), "rowwise"),
    **dict.fromkeys(("attn.q_norm", "attn.k_norm"), "per_head"),
    **dict.fromkeys(("sa_norm", "mlp_norm", "sa_scale", "mlp_scale"), "replicate"),
}


def block_plan(*stacks: str) -> TpPlan:
    """The usual plan for these stacks of transformer blocks."""
    return {f"{stack}.*.{name}": style for stack in stacks for name, style in _BLOCK_PLAN.items()}


def replicated(*names: str) -> TpPlan:
    return dict.fromkeys(names, "replicate")
