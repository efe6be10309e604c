"""Mllama's cross-attention layers, and the model that they are part of."""

from torch import Tensor, nn
from torchtune.modules import TanhGate

from checkpoint.families.mllama.spec import (
    ADDED_TOKENS,
    MllamaSpec,
    MllamaText,
)
from tiletune.families.mllama.encoder import Encoder
from tiletune.families.mllama.packing import CrossInputs
from tiletune.model.attention import Attention
from tiletune.model.decoder import Decoder, GatedMlp, RMSNorm, SelfLayer
from tiletune.model.whole import Model


class CrossLayer(nn.Module):
    """Unlike torchtune's, it computes only the rows it changes, and can withhold just the MLP."""

    def __init__(self, text: MllamaText) -> None:
        super().__init__()
        q_norm, k_norm = (RMSNorm(text.head_width, text.norm_eps) for _ in range(2))
        self.attn = Attention(text.width, text.heads, text.kv_heads, q_norm, k_norm)
        self.mlp = GatedMlp(text)
        self.ca_norm = RMSNorm(text.width, text.norm_eps)
        self.mlp_norm = RMSNorm(text.width, text.norm_eps)
        self.ca_scale = TanhGate()
        self.mlp_scale = TanhGate()

    def forward(self, x: Tensor, image_states: Tensor | None, cross: CrossInputs) -> Tensor:
        attending, seeing = cross.attending, cross.seeing_image
        attended = self.attn(self.ca_norm(attending.take(x)), image_states, mask=cross.attention)
        x = attending.add(x, self.ca_scale(attended))
        return seeing.add(x, self.mlp_scale(self.mlp(self.mlp_norm(seeing.take(x)))))


def mllama(spec: MllamaSpec) -> Model:
    text = spec.text
    layers = (
        CrossLayer(text) if i in text.cross_layers else SelfLayer(text) for i in range(text.layers)
    )
    projector = nn.Linear(spec.vision.output_width, text.width)
    return Model(spec, Encoder(spec), projector, Decoder(spec, layers, ADDED_TOKENS))
