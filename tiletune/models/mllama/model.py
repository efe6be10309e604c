"""Mllama's modules: the vision encoder, and the decoder's cross-attention blocks."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiletune.models.common.block import Attention, Block, BlockInputs
from tiletune.models.common.decoder import Decoder, GatedMlp, RMSNorm, Rope, decoder_layer
from tiletune.models.common.model import Model
from tiletune.models.common.vit import Gelu, embed_patches, vit_layer
from tiletune.models.mllama.config import ADDED_TOKENS, MllamaSpec, MllamaText
from tiletune.models.mllama.cross_attention import CrossInputs
from tiletune.models.mllama.images import ImageInputs
from tiletune.models.mllama.tile_tables import table_shapes


def _per_tile(table: Tensor, images: ImageInputs) -> Tensor:
    """[tiles, tokens or 1, hidden_size]. A grid has no entry for padding tiles, which get zeros."""
    # index_select's backward is nondeterministic on a GPU, so TP replicas would drift apart.
    entries = F.embedding(images.table_slots, table.flatten(2).flatten(0, 1))
    return _pad_tiles(entries.unflatten(1, table.shape[2:]), images)


def _pad_tiles(x: Tensor, images: ImageInputs) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, 0, images.tiles - len(x)))


def _in_attention_order(tokens: Tensor, fillers: Tensor, images: ImageInputs) -> Tensor:
    """[tiles, tokens, hidden_size] and [tiles, hidden_size] -> [packed tokens, hidden_size]."""
    return F.embedding(images.to_attention_order, torch.cat([tokens.flatten(0, 1), fillers]))


class TilePositions(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(shape))
        self.gate = nn.Parameter(torch.empty(1))

    def forward(self, images: ImageInputs) -> Tensor:
        return _per_tile(self.table, images) * self.gate.tanh()


class TokenPositions(nn.Module):
    def __init__(self, local_shape: tuple[int, ...], tiled_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.local = nn.Parameter(torch.empty(local_shape))
        self.tiled = nn.Parameter(torch.empty(tiled_shape))
        self.gate = nn.Parameter(torch.empty(1))

    def forward(self, images: ImageInputs) -> Tensor:
        gate = self.gate.tanh()
        return (1 - gate) * self.local + gate * _per_tile(self.tiled, images)


class Encoder(nn.Module):
    def __init__(self, spec: MllamaSpec, gate: Callable[[], nn.Module]) -> None:
        super().__init__()
        vision, hidden_size = spec.vision, spec.vision.hidden_size
        tiled, pre_tile, post_tile = table_shapes(vision).values()
        # State 0 is the first layer's input, and state i + 1 is layer i's output.
        self.tapped_states = [tap + spec.switches.taps_outputs for tap in vision.taps]
        self.class_embedding = nn.Parameter(torch.empty(hidden_size))
        self.conv = nn.Conv2d(3, hidden_size, vision.patch_size, vision.patch_size, bias=False)
        self.positions = TokenPositions(tiled[2:], tiled)
        self.pre_tile = TilePositions(pre_tile)
        self.post_tile = TilePositions(post_tile)
        # Meta's code and transformers both ignore the configured eps in these two.
        self.ln_pre = nn.LayerNorm(hidden_size)
        self.ln_post = nn.LayerNorm(hidden_size)
        vit = partial(vit_layer, vision, attention_bias=False)
        self.layers = nn.ModuleList(vit(Gelu()) for _ in range(vision.layers))
        self.global_layers = nn.ModuleList(
            vit(Gelu(), gate=gate) for _ in range(vision.global_layers)
        )

    def forward(self, images: ImageInputs) -> Tensor:
        """Features of the visible tiles: [visible tiles * tokens, hidden_size * (1 + taps)]."""
        patches = embed_patches(self.conv, images.pixels, images.normalization)
        x = _pad_tiles(patches, images) + self.pre_tile(images)
        x = torch.cat([self.class_embedding.expand(images.tiles, 1, -1), x], dim=1)
        x = self.ln_pre(x + self.positions(images))  # [tiles, tokens, hidden_size]
        tile_shape = x.shape
        x = _in_attention_order(x, x.new_zeros(images.tiles, x.shape[2]), images)

        states, inputs = {0: x}, BlockInputs(images.attention)
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x, inputs)
            if index in self.tapped_states:
                states[index] = x

        entries = self.post_tile(images)  # [tiles, 1, hidden_size]
        x = self.ln_post(x) + _in_attention_order(entries.expand(tile_shape), entries[:, 0], images)
        for layer in self.global_layers:
            x = layer(x, inputs)

        visible = images.to_tile_order
        taps = [states[index].index_select(0, visible) for index in self.tapped_states]
        return torch.cat([x.index_select(0, visible), torch.stack(taps, dim=-1).flatten(1)], dim=-1)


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


def mllama(spec: MllamaSpec, rope: Rope, gate: Callable[[], nn.Module]) -> Model:
    """`gate` makes a tanh gate, with one parameter called `scale`."""
    text = spec.text
    layers = (
        CrossAttentionBlock(text, gate) if index in text.cross_layers else decoder_layer(text)
        for index in range(text.layers)
    )
    projector = nn.Linear(spec.vision.output_dim, text.hidden_size)
    return Model(spec, Encoder(spec, gate), projector, Decoder(spec, layers, rope, ADDED_TOKENS))
