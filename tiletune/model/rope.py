"""Rotary positions, with a head's two halves paired as in Hugging Face checkpoints."""

import math

import torch
from torch import Tensor

from checkpoint.spec import TextSpec

Rotation = tuple[Tensor, Tensor]  # cos and sin, each [rows, 1, head_width / 2], fp32


def rotation_at(positions: Tensor, spec: TextSpec) -> Rotation:
    exponents = torch.arange(0, spec.head_width, 2, device=positions.device) / spec.head_width
    frequencies = 1.0 / spec.rope_theta**exponents
    if scaling := spec.rope_scaling:
        # Waves that turn often within the original context stay; slow ones stretch; others blend.
        turns = frequencies * (scaling.original_positions / (2 * math.pi))
        span = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / span).clamp(0, 1)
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
