"""A vision transformer's patch embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def embed_patches(conv: nn.Conv2d, pixels: Tensor, normalization: Tensor) -> Tensor:
    """The convolution as a matrix product, which cuDNN cannot round to TF32."""
    patch, weight = conv.kernel_size[0], conv.weight
    # [tiles, 3, side, side] -> [tiles, patches, 3, patch * patch]
    cut = pixels.unfold(2, patch, patch).unfold(3, patch, patch)
    patches = cut.permute(0, 2, 3, 1, 4, 5).flatten(4).flatten(1, 2)
    scale, shift = normalization.unsqueeze(-1)
    normalized = torch.addcmul(shift, patches.float(), scale).to(weight.dtype)
    return F.linear(normalized.flatten(2), weight.flatten(1), conv.bias)
