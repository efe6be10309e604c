"""The Llama decoder, with the options that its relatives need."""

from collections.abc import Callable, Iterable, Sequence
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
# From the family's position_ids, and whether the layer has a sliding window.
Rope = Callable[[Tensor, bool], CosSin]


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, zero_centered
        self.scale = nn.Parameter(torch.empty(hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        scale = 1 + self.scale if self.zero_centered else self.scale
        return F.rms_norm(x, x.shape[-1:], scale, self.eps)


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
    def __init__(self, text: TextSpec, activation: Callable[[Tensor], Tensor] = F.silu) -> None:
        super().__init__()
        self.activation = activation
        self.w1 = nn.Linear(text.hidden_size, text.intermediate_size, bias=False)
        self.w2 = nn.Linear(text.intermediate_size, text.hidden_size, bias=False)
        self.w3 = nn.Linear(text.hidden_size, text.intermediate_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.w1, self.w3)
        output: Tensor = self.w2(self.activation(gate) * up)
        return output


def decoder_layer(text: TextSpec) -> Block:
    q_norm, k_norm = (
        RMSNorm(text.head_dim, text.norm_eps) if text.has_qk_norm else None for _ in "qk"
    )
    return SelfAttentionBlock(
        Attention(text.hidden_size, text.heads, text.kv_heads, text.head_dim, q_norm, k_norm),
        GatedMlp(text),
        RMSNorm(text.hidden_size, text.norm_eps),
        RMSNorm(text.hidden_size, text.norm_eps),
    )


class Decoder(nn.Module):
    """Image states replace token embeddings, or enter through cross-attention blocks.

    States may be several times hidden_size wide. The further parts are then added to the image
    tokens after the first layers, one part to a layer (DeepStack).
    """

    def __init__(
        self,
        spec: ModelSpec,
        layers: Iterable[Block],
        rope: Rope,
        extra_tokens: int = 0,
        embedding_scale: float | None = None,
        zero_centered_norm: bool = False,
    ) -> None:
        super().__init__()
        text = self.text = spec.text
        self.rope, self.embedding_scale = rope, embedding_scale
        self.tok_embeddings = nn.Embedding(text.vocab_size + extra_tokens, text.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(text.hidden_size, text.norm_eps, zero_centered_norm)
        self.output = None if spec.tied_head else Head(text)

    def cross_layers(self) -> list[nn.Module]:
        return [layer for layer in self.layers if layer.is_cross_attention]

    def forward(
        self, batch: PackedBatch, image_states: Tensor | None, loss_head: LossHead
    ) -> Tensor:
        x, deepstack = self._embed(batch, image_states)  # [tokens, hidden_size]
        full = sliding = BlockInputs(
            batch.attention, self.rope(batch.position_ids, False), batch.cross
        )
        if self.text.sliding_layers:
            attention = batch.attention.within(self.text.sliding_window)
            sliding = BlockInputs(attention, self.rope(batch.position_ids, True))
        last, kept = self.layers[-1], batch.logits_to_keep
        # With a single kept token, torch.compile would recompile the last MLP.
        drops_early = not last.is_cross_attention and len(kept) > 1
        for index, layer in enumerate(self.layers):
            inputs = sliding if index in self.text.sliding_layers else full
            if layer is last and drops_early:
                x = layer(x, replace(inputs, tokens_to_keep=kept))
            elif not layer.is_cross_attention:
                x = layer(x, inputs)
            elif batch.cross is not None:
                x = layer(x, inputs, image_states)
            if index < len(deepstack):
                x = x + _at_image_tokens(batch, torch.zeros_like(x), deepstack[index])
        x = self.norm(x if drops_early else x.index_select(0, kept))
        if self.output is None:
            return loss_head(x, self.tok_embeddings.weight)
        output: Tensor = self.output(x, loss_head)
        return output

    def _embed(
        self, batch: PackedBatch, image_states: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The first layer's input, and the image states to add after the first layers."""
        x = batch.inputs_embeds
        if x is None:
            x = self.tok_embeddings(batch.input_ids)
        if self.embedding_scale:  # rounded to x's dtype, as in transformers
            x = x * x.new_full((), self.embedding_scale)
        if image_states is None or batch.embedding_index is None:
            return x, ()
        first, *deepstack = image_states.split(x.shape[1], dim=1)
        return _at_image_tokens(batch, x, first), deepstack


def _at_image_tokens(batch: PackedBatch, x: Tensor, image_states: Tensor) -> Tensor:
    """x, with each image token replaced by its state."""
    assert batch.embedding_index is not None
    # Unlike index_select, embedding has a deterministic backward, so TP replicas agree.
    return F.embedding(batch.embedding_index, torch.cat([x, image_states]))
