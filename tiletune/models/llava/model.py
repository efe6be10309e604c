"""CLIP, up to the layer whose output LLaVA reads."""

import torch
from torch import Tensor, nn

from tiletune.models.common.block import BlockInputs
from tiletune.models.common.vit import Tiles, vit_layer
from tiletune.models.llava.config import LlavaVision


class QuickGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


class Encoder(nn.Module):
    def __init__(self, vision: LlavaVision) -> None:
        super().__init__()
        hidden_size, patch = vision.hidden_size, vision.patch_size
        self.conv = nn.Conv2d(3, hidden_size, patch, patch, bias=False)
        self.class_token = nn.Parameter(torch.empty(hidden_size))
        self.positions = nn.Parameter(torch.empty(vision.tokens_per_tile, hidden_size))
        self.ln_pre = nn.LayerNorm(hidden_size, vision.norm_eps)
        self.layers = nn.ModuleList()
        self.unused = nn.ModuleDict({"ln_post": nn.LayerNorm(hidden_size, vision.norm_eps)})
        for index in range(vision.layers):
            holder = self.layers if index < vision.used_layers else self.unused
            holder.add_module(str(index), vit_layer(vision, QuickGelu()))

    def forward(self, tiles: Tiles) -> Tensor:
        """[tiles * patches, hidden_size]"""
        patches = tiles.embedded_by(self.conv)
        tokens = torch.cat([self.class_token.expand(len(patches), 1, -1), patches], dim=1)
        x: Tensor = self.ln_pre((tokens + self.positions).flatten(0, 1))
        for layer in self.layers:
            x = layer(x, BlockInputs(tiles.attention))
        return x.view_as(tokens)[:, 1:].flatten(0, 1).clone()  # FSDP warns about returned views
