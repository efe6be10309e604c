"""SigLIP, and the pixel shuffle that follows it."""

import torch
from torch import Tensor, nn

from tiletune.models.common.block import BlockInputs
from tiletune.models.common.vit import Gelu, Tiles, vit_layer
from tiletune.models.idefics3.config import Idefics3Vision


class Encoder(nn.Module):
    def __init__(self, vision: Idefics3Vision) -> None:
        super().__init__()
        self.spec = vision
        self.conv = nn.Conv2d(3, vision.hidden_size, vision.patch_size, vision.patch_size)
        self.positions = nn.Parameter(torch.empty(vision.tokens_per_tile, vision.hidden_size))
        self.layers = nn.ModuleList(vit_layer(vision, Gelu("tanh")) for _ in range(vision.layers))
        self.ln_post = nn.LayerNorm(vision.hidden_size, vision.norm_eps)

    def forward(self, tiles: Tiles) -> Tensor:
        """[tiles * text_tokens_per_tile, output_dim]"""
        x = tiles.embedded_by(self.conv) + self.positions
        x = x.flatten(0, 1)  # [tiles * patches, hidden_size]
        for layer in self.layers:
            x = layer(x, BlockInputs(tiles.attention))
        scale = self.spec.scale_factor
        # Pixel shuffle: [tiles * groups, scale, groups, scale * hidden_size]
        groups = self.spec.patches_per_side // scale
        squares = self.ln_post(x).view(-1, scale, groups, scale * x.shape[1])
        shuffled: Tensor = squares.transpose(1, 2).reshape(-1, self.spec.output_dim)
        return shuffled.clone()  # FSDP warns about returned views
