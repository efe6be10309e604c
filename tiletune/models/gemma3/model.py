"""SigLIP with average pooling, the projector, and Gemma's decoder layer."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiletune.models.common.block import Attention, Block, SelfAttentionBlock
from tiletune.models.common.decoder import GatedMlp, RMSNorm
from tiletune.models.common.vit import Siglip
from tiletune.models.gemma3.config import Gemma3Spec, Gemma3Text


class Encoder(Siglip):
    def merge(self, squares: Tensor) -> Tensor:
        return squares.mean(dim=(1, 3)).flatten(0, 1).clone()  # FSDP warns about returned views


class Projector(nn.Module):
    """Its matrix is no linear layer in transformers, so neither LoRA nor NF4 applies to it."""

    def __init__(self, spec: Gemma3Spec) -> None:
        super().__init__()
        self.norm = RMSNorm(spec.vision.hidden_size, spec.vision.norm_eps, zero_centered=True)
        self.projection = nn.Parameter(torch.empty(spec.vision.hidden_size, spec.text.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(self.norm(x), self.projection)


def gemma_layer(text: Gemma3Text) -> Block:
    norm = partial(RMSNorm, eps=text.norm_eps, zero_centered=True)
    attention = Attention(
        text.hidden_size,
        text.heads,
        text.kv_heads,
        text.head_dim,
        q_norm=norm(text.head_dim),
        k_norm=norm(text.head_dim),
        scale=text.query_pre_attn_scalar**-0.5,
    )
    return SelfAttentionBlock(
        attention,
        GatedMlp(text, partial(F.gelu, approximate="tanh")),
        sa_norm=norm(text.hidden_size),
        mlp_norm=norm(text.hidden_size),
        sa_scale=norm(text.hidden_size),
        mlp_scale=norm(text.hidden_size),
    )
