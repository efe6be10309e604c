"""The language model, with its cross-attention layers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtune.modules import FeedForward, TanhGate

from checkpoint.spec import ADDED_TOKENS, TextSpec
from tiletune.model.attention import Attention
from tiletune.model.attention_plan import AttentionPlan
from tiletune.model.inputs import CrossInputs, Inputs
from tiletune.model.rope import Rotation, rotation_at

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


class SelfLayer(nn.Module):
    """Unlike torchtune's, it can drop rows between the attention and the MLP."""

    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.attn = Attention(text.width, text.heads, text.kv_heads)
        self.mlp = _mlp(text)
        self.sa_norm = RMSNorm(text.width, text.norm_eps)
        self.mlp_norm = RMSNorm(text.width, text.norm_eps)

    def forward(
        self, x: Tensor, plan: AttentionPlan, rotation: Rotation, kept_rows: Tensor | None
    ) -> Tensor:
        normed = self.sa_norm(x)
        x = x + self.attn(normed, normed, mask=plan, input_pos=rotation)
        if kept_rows is not None:
            x = x.index_select(0, kept_rows)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class CrossLayer(nn.Module):
    """Unlike torchtune's, it computes only the rows it changes, and can withhold just the MLP."""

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
        attending, seeing = cross.attending, cross.seeing_image
        attended = self.attn(self.ca_norm(attending.take(x)), image_states, mask=cross.attention)
        x = attending.add(x, self.ca_scale(attended))
        return seeing.add(x, self.mlp_scale(self.mlp(self.mlp_norm(seeing.take(x)))))


class Decoder(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.spec = text
        self.tok_embeddings = nn.Embedding(text.vocab_size + ADDED_TOKENS, text.width)
        self.layers = nn.ModuleList(
            CrossLayer(text) if index in text.cross_layers else SelfLayer(text)
            for index in range(text.layers)
        )
        self.norm = RMSNorm(text.width, text.norm_eps)
        self.output = Head(text)

    def forward(self, inputs: Inputs, image_states: Tensor | None, read_out: ReadOut) -> Tensor:
        x = self.tok_embeddings(inputs.tokens)  # [rows, width]
        rotation = rotation_at(inputs.positions, self.spec)
        last = self.layers[-1]
        # For a single row, torch.compile would make the last MLP another graph.
        drops_early = isinstance(last, SelfLayer) and len(inputs.read_rows) > 1
        for layer in self.layers:
            if isinstance(layer, SelfLayer):
                kept_rows = inputs.read_rows if drops_early and layer is last else None
                x = layer(x, inputs.attention, rotation, kept_rows)
            elif inputs.cross is not None:
                x = layer(x, image_states, inputs.cross)
        if not drops_early:
            x = x.index_select(0, inputs.read_rows)
        output: Tensor = self.output(self.norm(x), read_out)
        return output
