"""Rotary positions, with a head's two halves paired as in Hugging Face checkpoints."""

import torch
from torch import Tensor

from checkpoint.spec import TextSpec

Rotation = tuple[Tensor, Tensor]  # cos and sin, each [rows, 1, head_width / 2], fp32


def rotation_at(positions: Tensor, spec: TextSpec) -> Rotation:
    exponents = torch.arange(0, spec.head_width, 2, device=positions.device) / spec.head_width
    frequencies = 1.0 / spec.rope_theta**exponents
    if scaling := spec.rope_scaling:
        kept = scaling.share_kept(frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    angles = positions[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: Rotation | None) -> Tensor:
    """x is [rows, heads, head_width]."""
    if rotation is None:
        return x
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)
