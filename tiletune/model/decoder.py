"""The Llama decoder."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.spec import ModelSpec, TextSpec
from tiletune.model.attention import Attention
from tiletune.model.attention_plan import AttentionPlan
from tiletune.model.inputs import Inputs
from tiletune.model.kv_cache import DecodingPlan
from tiletune.model.rope import Rotation, rotation_at

# From final states [rows, width] and the LM head's weight to logits, or straight to a loss.
ReadOut = Callable[[Tensor, Tensor], Tensor]


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.scale = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.scale, self.eps)


class HostEmbedding(nn.Embedding):
    """Frozen, and whole in each rank's host memory. Only the rows that are read reach the GPU."""

    def __init__(self, rows: int, width: int, stored: torch.dtype, output: torch.dtype) -> None:
        super().__init__(rows, width, dtype=stored)
        self.output_dtype = output

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens.cpu(), self.weight).to(tokens.device, self.output_dtype)


class Head(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(text.vocab_size, text.width))

    def forward(self, x: Tensor, read_out: ReadOut) -> Tensor:
        return read_out(x, self.weight)


class GatedMlp(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.w1 = nn.Linear(text.width, text.mlp_width, bias=False)
        self.w2 = nn.Linear(text.mlp_width, text.width, bias=False)
        self.w3 = nn.Linear(text.width, text.mlp_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.w2(F.silu(self.w1(x)) * self.w3(x))
        return output


class SelfLayer(nn.Module):
    """It can drop rows between the attention and the MLP."""

    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.attn = Attention(text.width, text.heads, text.kv_heads)
        self.mlp = GatedMlp(text)
        self.sa_norm = RMSNorm(text.width, text.norm_eps)
        self.mlp_norm = RMSNorm(text.width, text.norm_eps)

    def forward(
        self,
        x: Tensor,
        plan: AttentionPlan | DecodingPlan,
        rotation: Rotation,
        kept_rows: Tensor | None,
    ) -> Tensor:
        normed = self.sa_norm(x)
        x = x + self.attn(normed, normed, mask=plan, input_pos=rotation)
        if kept_rows is not None:
            x = x.index_select(0, kept_rows)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class Decoder(nn.Module):
    """Images join the text, or reach it through those of `layers` that are no SelfLayer."""

    def __init__(self, spec: ModelSpec, layers: Iterable[nn.Module], extra_tokens: int = 0) -> None:
        super().__init__()
        text = self.spec = spec.text
        self.tok_embeddings = nn.Embedding(text.vocab_size + extra_tokens, text.width)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(text.width, text.norm_eps)
        self.output = None if spec.tied_head else Head(text)

    def cross_layers(self) -> list[nn.Module]:
        return [layer for layer in self.layers if not isinstance(layer, SelfLayer)]

    def forward(self, inputs: Inputs, image_states: Tensor | None, read_out: ReadOut) -> Tensor:
        x = self.tok_embeddings(inputs.tokens)  # [rows, width]
        if image_states is not None and inputs.image_rows is not None:
            assert inputs.image_sources is not None
            # Unlike index_select's, this backward adds in one order, so TP ranks' copies agree.
            x = x.index_copy(0, inputs.image_rows, F.embedding(inputs.image_sources, image_states))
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
        if self.output is None:
            return read_out(self.norm(x), self.tok_embeddings.weight)
        output: Tensor = self.output(self.norm(x), read_out)
        return output
