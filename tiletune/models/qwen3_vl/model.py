"""Qwen3-VL's encoder, and the mergers that project its last layer and some inner ones."""

from collections.abc import Sequence
from math import isqrt

import torch
from torch import Tensor, nn

from tiletune.models.common.block import BlockInputs
from tiletune.models.common.patch_grid import PatchGrids
from tiletune.models.common.rope import axial_rope
from tiletune.models.common.vit import Gelu, VitMlp, embed_patches, vit_layer
from tiletune.models.qwen3_vl.config import VISION_ROPE_THETA, Qwen3VLSpec, Qwen3VLVision


class Encoder(nn.Module):
    def __init__(self, vision: Qwen3VLVision) -> None:
        super().__init__()
        self.spec, kernel = vision, (vision.frames, vision.patch_size, vision.patch_size)
        self.conv = nn.Conv3d(3, vision.hidden_size, kernel, kernel)
        self.positions = nn.Parameter(torch.empty(vision.table_size, vision.hidden_size))
        self.layers = nn.ModuleList(
            vit_layer(vision, Gelu("tanh"), fused_qkv=True) for _ in range(vision.layers)
        )

    def forward(self, grids: PatchGrids) -> tuple[Tensor, ...]:
        """The last layer's output, then the DeepStack layers'. Each is [patches, hidden_size]."""
        vision = self.spec
        x = embed_patches(self.conv, grids.pixels, grids.normalization).flatten(0, 1)
        x = x + grids.interpolated(self.positions, isqrt(vision.table_size))
        rope = axial_rope(grids.coordinates, vision.head_dim, VISION_ROPE_THETA)
        inner = []
        for index, layer in enumerate(self.layers):
            x = layer(x, BlockInputs(grids.attention, rope))
            if index in vision.deepstack_layers:
                inner.append(x)
        return x, *inner


class Merger(nn.Module):
    """Makes one token of each tile's patches. It normalizes each patch, or all of them as one."""

    def __init__(self, spec: Qwen3VLSpec, normalized_dim: int) -> None:
        super().__init__()
        self.merged_dim = spec.vision.output_dim
        self.norm = nn.LayerNorm(normalized_dim, spec.vision.norm_eps)
        self.mlp = VitMlp(self.merged_dim, self.merged_dim, spec.text.hidden_size, Gelu())

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x.view(-1, *self.norm.normalized_shape))
        output: Tensor = self.mlp(normed.view(-1, self.merged_dim))
        return output


class Projector(nn.Module):
    def __init__(self, spec: Qwen3VLSpec) -> None:
        super().__init__()
        vision = spec.vision
        self.merger = Merger(spec, vision.hidden_size)
        self.deepstack = nn.ModuleList(
            Merger(spec, vision.output_dim) for _ in vision.deepstack_layers
        )

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        """[tiles, mergers * hidden_size], which the decoder splits again."""
        pairs = zip((self.merger, *self.deepstack), states, strict=True)
        return torch.cat([merger(own) for merger, own in pairs], dim=1)
