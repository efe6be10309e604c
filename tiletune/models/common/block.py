"""The transformer block and its attention module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tiletune.models.common.attention import DenseMetadata, VarlenMetadata, attend
from tiletune.models.common.kv_cache import DecodeMetadata, KVCache
from tiletune.models.common.lora import project
from tiletune.models.common.rope import CosSin, apply_rope

AttentionMetadata = VarlenMetadata | DenseMetadata | DecodeMetadata


class Attention(nn.Module):
    """Head counts follow from the projections' output sizes, so it works on a TP shard."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        bias: bool = False,
        scale: float | None = None,  # of the scores. By default, head_dim ** -0.5
        fused_qkv: bool = False,  # one projection, for as many KV heads as heads
    ) -> None:
        super().__init__()
        self.head_dim, self.scale, self.fused_qkv = head_dim, scale, fused_qkv
        if fused_qkv:
            self.qkv = nn.Linear(hidden_size, 3 * num_heads * head_dim, bias=bias)
        else:
            self.q_proj = nn.Linear(hidden_size, num_heads * head_dim, bias=bias)
            self.k_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=bias)
            self.v_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, bias=bias)
        self.output_proj = nn.Linear(num_heads * head_dim, hidden_size, bias=bias)
        self.q_norm = q_norm or nn.Identity()
        self.k_norm = k_norm or nn.Identity()
        self.cache: KVCache | None = None

    def forward(
        self, x: Tensor, y: Tensor | None, metadata: AttentionMetadata, rope: CosSin | None = None
    ) -> Tensor:
        """Queries come from x and keys from y, [tokens, hidden_size]. Without y, from the cache."""
        queries, *new = self.project_self(x, rope) if y is x else self.project_cross(x, y)
        if isinstance(metadata, DecodeMetadata):
            assert self.cache is not None
            attended = self.cache.attend(queries, new, metadata, self.scale)
        else:
            keys, values = new
            attended = attend(queries, keys, values, metadata, self.scale)
            if self.cache:
                self.cache.store(new)
        output: Tensor = self.output_proj(attended.flatten(1))
        return output

    def project_self(self, x: Tensor, rope: CosSin | None) -> Sequence[Tensor]:
        if self.fused_qkv:
            return self._heads(self.qkv(x).chunk(3, dim=1), rope)
        return self._heads(project(x, self.q_proj, self.k_proj, self.v_proj), rope)

    def project_cross(self, x: Tensor, y: Tensor | None) -> Sequence[Tensor]:
        keys_and_values = [] if y is None else project(y, self.k_proj, self.v_proj)
        return self._heads([self.q_proj(x), *keys_and_values], rope=None)

    def _heads(self, projected: Sequence[Tensor], rope: CosSin | None) -> Sequence[Tensor]:
        """Queries, then any keys and values, each [tokens, heads, head_dim]."""
        heads = [torch.unflatten(own, 1, (-1, self.head_dim)) for own in projected]
        normed = [norm(own) for norm, own in zip((self.q_norm, self.k_norm), heads, strict=False)]
        return [apply_rope(own, rope) for own in normed] + heads[2:]


@dataclass(frozen=True)
class BlockInputs:
    """A block's inputs that need no gradient. The others are arguments, for FSDP's hooks to see."""

    attention: AttentionMetadata
    rope: CosSin | None = None
    cross: Any = None  # what the family's cross-attention blocks take
    tokens_to_keep: Tensor | None = None  # in the last layer: only these tokens go through the MLP


class Block(nn.Module):
    """TP, LoRA and activation checkpointing rely on the names `attn` and `mlp`."""

    is_cross_attention: ClassVar[bool] = False

    def __init__(self, attn: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.attn, self.mlp = attn, mlp

    def forward(
        self, hidden_states: Tensor, inputs: BlockInputs, image_states: Tensor | None = None
    ) -> Tensor:
        """[tokens, hidden_size]. Only a cross-attention block is given `image_states`."""
        raise NotImplementedError


class SelfAttentionBlock(Block):
    def __init__(
        self,
        attn: Attention,
        mlp: nn.Module,
        sa_norm: nn.Module,
        mlp_norm: nn.Module,
        sa_scale: nn.Module | None = None,
        mlp_scale: nn.Module | None = None,
    ) -> None:
        super().__init__(attn, mlp)
        self.sa_norm, self.mlp_norm = sa_norm, mlp_norm
        self.sa_scale, self.mlp_scale = sa_scale or nn.Identity(), mlp_scale or nn.Identity()

    def forward(
        self, hidden_states: Tensor, inputs: BlockInputs, image_states: Tensor | None = None
    ) -> Tensor:
        normed = self.sa_norm(hidden_states)
        x = hidden_states + self.sa_scale(self.attn(normed, normed, inputs.attention, inputs.rope))
        if inputs.tokens_to_keep is not None:
            x = x.index_select(0, inputs.tokens_to_keep)
        output: Tensor = x + self.mlp_scale(self.mlp(self.mlp_norm(x)))
        return output
