"""The language model, with its cross-attention layers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtune.modules import FeedForward, TanhGate, TransformerSelfAttentionLayer

from checkpoint.spec import ADDED_TOKENS, TextSpec
from tiletune.model.attention import Attention
from tiletune.model.inputs import CrossInputs, Inputs
from tiletune.model.rope import rotation_at

# From final states [rows, width] and the LM head's weight to logits, or straight to a loss.
ReadOut = Callable[[Tensor, Tensor], Tensor]


class RMSNorm(nn.Module):
    """torchtune's upcasts its input but not its scale, which rules out the fused kernel in bf16."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.scale = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.scale, self.eps)


class Head(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(text.vocab_size, text.width))

    def forward(self, x: Tensor, read_out: ReadOut) -> Tensor:
        return read_out(x, self.weight)


def _mlp(text: TextSpec) -> nn.Module:
    mlp: nn.Module = FeedForward(
        gate_proj=nn.Linear(text.width, text.mlp_width, bias=False),
        down_proj=nn.Linear(text.mlp_width, text.width, bias=False),
        up_proj=nn.Linear(text.width, text.mlp_width, bias=False),
    )
    return mlp


def _self_layer(text: TextSpec) -> nn.Module:
    layer: nn.Module = TransformerSelfAttentionLayer(
        Attention(text.width, text.heads, text.kv_heads),
        _mlp(text),
        sa_norm=RMSNorm(text.width, text.norm_eps),
        mlp_norm=RMSNorm(text.width, text.norm_eps),
    )
    return layer


class CrossLayer(nn.Module):
    """Unlike torchtune's, it can apply attention to a row and still withhold the MLP."""

    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        q_norm, k_norm = (RMSNorm(text.head_width, text.norm_eps) for _ in range(2))
        self.attn = Attention(text.width, text.heads, text.kv_heads, q_norm, k_norm)
        self.mlp = _mlp(text)
        self.ca_norm = RMSNorm(text.width, text.norm_eps)
        self.mlp_norm = RMSNorm(text.width, text.norm_eps)
        self.ca_scale = TanhGate()
        self.mlp_scale = TanhGate()

    def forward(self, x: Tensor, image_states: Tensor | None, cross: CrossInputs) -> Tensor:
        attended = self.attn(self.ca_norm(x), image_states, mask=cross.attention)
        x = x + self.ca_scale(attended) * cross.attends
        output: Tensor = x + self.mlp_scale(self.mlp(self.mlp_norm(x))) * cross.sees_image
        return output


class Decoder(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.spec = text
        self.tok_embeddings = nn.Embedding(text.vocab_size + ADDED_TOKENS, text.width)
        self.layers = nn.ModuleList(
            CrossLayer(text) if index in text.cross_layers else _self_layer(text)
            for index in range(text.layers)
        )
        self.norm = RMSNorm(text.width, text.norm_eps)
        self.output = Head(text)

    def forward(self, inputs: Inputs, image_states: Tensor | None, read_out: ReadOut) -> Tensor:
        x = self.tok_embeddings(inputs.tokens)  # [rows, width]
        rotation = rotation_at(inputs.positions, self.spec)
        for index, layer in enumerate(self.layers):
            if index not in self.spec.cross_layers:
                x = layer(x, mask=inputs.attention, input_pos=rotation)
            elif inputs.cross is not None:
                x = layer(x, image_states, inputs.cross)
        output: Tensor = self.output(self.norm(x.index_select(0, inputs.read_rows)), read_out)
        return output
