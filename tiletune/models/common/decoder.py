"""The Llama decoder."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.spec import ModelSpec, TextSpec
from tiletune.models.common.block import Attention, Block, BlockInputs, SelfAttentionBlock
from tiletune.models.common.lora import project
from tiletune.models.common.rope import CosSin
from tiletune.models.common.sample_packing import PackedBatch

# From final states [tokens, hidden_size] and the LM head's weight to logits, or straight to a loss.
LossHead = Callable[[Tensor, Tensor], Tensor]


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.scale = nn.Parameter(torch.empty(hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.scale, self.eps)


class HostEmbedding(nn.Embedding):
    """A frozen embedding, replicated in host memory. Only looked-up vectors go to the GPU."""

    def __init__(
        self, vocab_size: int, hidden_size: int, stored: torch.dtype, output: torch.dtype
    ) -> None:
        super().__init__(vocab_size, hidden_size, dtype=stored)
        self.output_dtype = output

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens.cpu(), self.weight).to(tokens.device, self.output_dtype)


class Head(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(text.vocab_size, text.hidden_size))

    def forward(self, x: Tensor, loss_head: LossHead) -> Tensor:
        return loss_head(x, self.weight)


class GatedMlp(nn.Module):
    def __init__(self, text: TextSpec) -> None:
        super().__init__()
        self.w1 = nn.Linear(text.hidden_size, text.intermediate_size, bias=False)
        self.w2 = nn.Linear(text.intermediate_size, text.hidden_size, bias=False)
        self.w3 = nn.Linear(text.hidden_size, text.intermediate_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.w1, self.w3)
        output: Tensor = self.w2(F.silu(gate) * up)
        return output


def decoder_layer(text: TextSpec) -> Block:
    return SelfAttentionBlock(
        Attention(text.hidden_size, text.heads, text.kv_heads, text.head_dim),
        GatedMlp(text),
        RMSNorm(text.hidden_size, text.norm_eps),
        RMSNorm(text.hidden_size, text.norm_eps),
    )


class Decoder(nn.Module):
    """Image states replace token embeddings, or enter through cross-attention blocks."""

    def __init__(
        self,
        spec: ModelSpec,
        layers: Iterable[Block],
        rope: Callable[[Tensor], CosSin],  # from the family's position_ids
        extra_tokens: int = 0,
    ) -> None:
        super().__init__()
        text, self.rope = spec.text, rope
        self.tok_embeddings = nn.Embedding(text.vocab_size + extra_tokens, text.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(text.hidden_size, text.norm_eps)
        self.output = None if spec.tied_head else Head(text)

    def cross_layers(self) -> list[nn.Module]:
        return [layer for layer in self.layers if layer.is_cross_attention]

    def forward(
        self, batch: PackedBatch, image_states: Tensor | None, loss_head: LossHead
    ) -> Tensor:
        x = batch.inputs_embeds  # [tokens, hidden_size]
        if x is None:
            x = self.tok_embeddings(batch.input_ids)
        if image_states is not None and batch.embedding_index is not None:
            # Unlike index_select, embedding has a deterministic backward, so TP replicas agree.
            x = F.embedding(batch.embedding_index, torch.cat([x, image_states]))
        inputs = BlockInputs(batch.attention, self.rope(batch.position_ids), batch.cross)
        last, kept = self.layers[-1], batch.logits_to_keep
        # With a single kept token, torch.compile would recompile the last MLP.
        drops_early = not last.is_cross_attention and len(kept) > 1
        for layer in self.layers:
            if layer is last and drops_early:
                x = layer(x, replace(inputs, tokens_to_keep=kept))
            elif not layer.is_cross_attention:
                x = layer(x, inputs)
            elif batch.cross is not None:
                x = layer(x, inputs, image_states)
        x = self.norm(x if drops_early else x.index_select(0, kept))
        if self.output is None:
            return loss_head(x, self.tok_embeddings.weight)
        output: Tensor = self.output(x, loss_head)
        return output
