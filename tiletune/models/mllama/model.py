"""Mllama's cross-attention layers, and the model that they are part of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tiletune.models.common.attention import Attention
from tiletune.models.common.block import Block, BlockInputs
from tiletune.models.common.decoder import Decoder, GatedMlp, RMSNorm, decoder_layer
from tiletune.models.common.model import Model
from tiletune.models.common.rope import CosSin
from tiletune.models.mllama.config import ADDED_TOKENS, MllamaSpec, MllamaText
from tiletune.models.mllama.cross_attention import CrossInputs
from tiletune.models.mllama.encoder import Encoder


class CrossAttentionBlock(Block):
    """Unlike torchtune's, it skips the text-only samples at the end, and can withhold the MLP."""

    is_cross_attention = True

    def __init__(self, text: MllamaText, gate: Callable[[], nn.Module]) -> None:
        q_norm, k_norm = (RMSNorm(text.head_dim, text.norm_eps) for _ in range(2))
        attn = Attention(text.hidden_size, text.heads, text.kv_heads, text.head_dim, q_norm, k_norm)
        super().__init__(attn, GatedMlp(text))
        self.ca_norm = RMSNorm(text.hidden_size, text.norm_eps)
        self.mlp_norm = RMSNorm(text.hidden_size, text.norm_eps)
        self.ca_scale = gate()
        self.mlp_scale = gate()

    def forward(
        self, hidden_states: Tensor, inputs: BlockInputs, image_states: Tensor | None = None
    ) -> Tensor:
        cross: CrossInputs = inputs.cross
        tokens = len(cross.attends)
        x = hidden_states[:tokens]
        attended = self.attn(self.ca_norm(x), image_states, cross.attention)
        x = torch.where(cross.attends, x + self.ca_scale(attended), x)
        x = torch.where(cross.sees_image, x + self.mlp_scale(self.mlp(self.mlp_norm(x))), x)
        return x if tokens == len(hidden_states) else torch.cat([x, hidden_states[tokens:]])


def mllama(
    spec: MllamaSpec, rope: Callable[[Tensor], CosSin], gate: Callable[[], nn.Module]
) -> Model:
    """`gate` makes a tanh gate, with one parameter called `scale`."""
    text = spec.text
    layers = (
        CrossAttentionBlock(text, gate) if index in text.cross_layers else decoder_layer(text)
        for index in range(text.layers)
    )
    projector = nn.Linear(spec.vision.output_dim, text.hidden_size)
    return Model(spec, Encoder(spec, gate), projector, Decoder(spec, layers, rope, ADDED_TOKENS))
