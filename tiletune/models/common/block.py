"""The transformer block, and the one signature that every block has."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from tiletune.models.common.attention import Attention, AttentionMetadata
from tiletune.models.common.rope import CosSin


@dataclass(frozen=True)
class BlockInputs:
    """All that a block reads and that takes no gradient. FSDP's hooks must see what does."""

    attention: AttentionMetadata
    rope: CosSin | None = None
    cross: Any = None  # what the family's cross-attention blocks take
    tokens_to_keep: Tensor | None = None  # if only these need the block's MLP


class Block(nn.Module):
    """TP, LoRA and activation checkpointing go by the names `attn` and `mlp`."""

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
