"""A plain vision transformer, in which each tile attends to itself alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.spec import MergingVision, VisionSpec
from tiletune.data.sample import Normalization
from tiletune.models.common.attention import DenseMetadata, SequenceGroup
from tiletune.models.common.block import Attention, Block, BlockInputs, SelfAttentionBlock


@dataclass(frozen=True)
class Tiles:
    pixels: Tensor  # pixel_values before normalization: [tiles, 3, side, side], uint8
    normalization: Tensor  # [2, 3]: scale and shift per channel
    mean_and_std: Tensor  # the same normalization in units of 0-255, [2, 3, 1, 1]
    attention: DenseMetadata

    @classmethod
    def of(cls, pixels: Tensor, normalization: Normalization, vision: VisionSpec) -> Self:
        length = vision.tokens_per_tile
        attention = DenseMetadata((SequenceGroup(len(pixels), length, real=length),))
        scale, shift = torch.tensor(normalization, dtype=torch.float64)[:, :, None, None]
        levels = torch.stack([-shift / scale, 1 / scale]).float()
        return cls(pixels, torch.tensor(normalization), levels, attention)

    def embedded_by(self, conv: nn.Conv2d) -> Tensor:
        """[tiles, patches, hidden_size]"""
        if self.pixels.is_cuda or conv.weight.dtype != torch.float32:
            return embed_patches(conv, self.pixels, self.normalization)
        # Round as transformers does: with released weights, one ulp here moves a logit by 1e-3.
        mean, std = self.mean_and_std
        patches: Tensor = conv((self.pixels - mean) / std)
        return patches.flatten(2).transpose(1, 2)


def embed_patches(conv: nn.Conv2d | nn.Conv3d, pixels: Tensor, normalization: Tensor) -> Tensor:
    """The convolution as a matrix product, which cuDNN cannot round to TF32."""
    patch, weight = conv.kernel_size[-1], conv.weight
    # [tiles, 3, side, side] -> [tiles, patches, 3, patch * patch]
    cut = pixels.unfold(2, patch, patch).unfold(3, patch, patch)
    patches = cut.permute(0, 2, 3, 1, 4, 5).flatten(4).flatten(1, 2)
    scale, shift = normalization.unsqueeze(-1)
    normalized = torch.addcmul(shift, patches.float(), scale).to(weight.dtype)
    if isinstance(conv, nn.Conv3d):  # an image is a video whose frames are all the same
        normalized = normalized.repeat(1, 1, 1, conv.kernel_size[0])
    return F.linear(normalized.flatten(2), weight.flatten(1), conv.bias)


class Gelu(nn.GELU):
    """In place if the input needs no gradient, which halves an MLP's memory."""

    def forward(self, x: Tensor) -> Tensor:
        gelu = F.gelu if x.requires_grad else torch.ops.aten.gelu_
        output: Tensor = gelu(x, approximate=self.approximate)
        return output


class VitMlp(nn.Module):
    def __init__(self, inputs: int, hidden_size: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        self.w1 = nn.Linear(inputs, hidden_size)
        self.w2 = nn.Linear(hidden_size, outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.w2(self.activation(self.w1(x)))
        return output


def vit_layer(
    vision: VisionSpec,
    activation: nn.Module,
    attention_bias: bool = True,
    gate: Callable[[], nn.Module] = nn.Identity,
    fused_qkv: bool = False,
) -> Block:
    hidden_size, heads = vision.hidden_size, vision.heads
    return SelfAttentionBlock(
        Attention(
            hidden_size, heads, heads, vision.head_dim, bias=attention_bias, fused_qkv=fused_qkv
        ),
        VitMlp(hidden_size, vision.intermediate_size, hidden_size, activation),
        sa_norm=nn.LayerNorm(hidden_size, vision.norm_eps),
        mlp_norm=nn.LayerNorm(hidden_size, vision.norm_eps),
        sa_scale=gate(),
        mlp_scale=gate(),
    )


class Siglip(nn.Module):
    def __init__(self, vision: MergingVision) -> None:
        super().__init__()
        self.spec = vision
        self.conv = nn.Conv2d(3, vision.hidden_size, vision.patch_size, vision.patch_size)
        self.positions = nn.Parameter(torch.empty(vision.tokens_per_tile, vision.hidden_size))
        self.layers = nn.ModuleList(vit_layer(vision, Gelu("tanh")) for _ in range(vision.layers))
        self.ln_post = nn.LayerNorm(vision.hidden_size, vision.norm_eps)

    def forward(self, tiles: Tiles) -> Tensor:
        x = tiles.embedded_by(self.conv) + self.positions
        x = x.flatten(0, 1)  # [tiles * patches, hidden_size]
        for layer in self.layers:
            x = layer(x, BlockInputs(tiles.attention))
        scale = self.spec.scale_factor
        columns = self.spec.patches_per_side // scale
        return self.merge(self.ln_post(x).view(-1, scale, columns, scale, x.shape[1]))

    def merge(self, squares: Tensor) -> Tensor:
        """[token rows, scale_factor, token columns, scale_factor, hidden_size] -> [tokens, dim]"""
        raise NotImplementedError
