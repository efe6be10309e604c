"""RoPE, with a head's two halves paired as in Hugging Face checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from checkpoint.spec import TextSpec

# Each [tokens, 1, head_dim], fp32. The sines of a head's first half are negated.
CosSin = tuple[Tensor, Tensor]


def llama_rope(spec: TextSpec, position_ids: Tensor) -> CosSin:
    return cos_and_sin(position_ids[:, None] * _text_frequencies(spec, position_ids.device))


def interleaved_mrope(spec: TextSpec, position_ids: Tensor, sections: Sequence[int]) -> CosSin:
    """M-RoPE: the frequencies take turns on time, height and width, until a section is used up.

    `position_ids` are [3, tokens], or [tokens] for text alone, whose three are equal.
    """
    time, height, width = position_ids.expand(3, -1)[:, :, None]
    positions = time.repeat(1, spec.head_dim // 2)
    positions[:, 1 : 3 * sections[1] : 3] = height
    positions[:, 2 : 3 * sections[2] : 3] = width
    return cos_and_sin(positions * _text_frequencies(spec, position_ids.device))


def axial_rope(coordinates: Tensor, head_dim: int, theta: float) -> CosSin:
    """2-D rope for an encoder. `coordinates` are each patch's row and column, [patches, 2]."""
    angles = coordinates[:, :, None] * rope_frequencies(head_dim // 2, theta, coordinates.device)
    return cos_and_sin(angles.flatten(1))


def rope_frequencies(dim: int, theta: float, device: torch.device) -> Tensor:
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, dim, 2, device=device) / dim)
    return frequencies


def _text_frequencies(spec: TextSpec, device: torch.device) -> Tensor:
    frequencies = rope_frequencies(spec.head_dim, spec.rope_theta, device)
    if scaling := spec.rope_scaling:
        kept = scaling.share_kept(frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    return frequencies


def cos_and_sin(angles: Tensor) -> CosSin:
    """`angles` are [tokens, head_dim / 2]."""
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def apply_rope(x: Tensor, rope: CosSin | None) -> Tensor:
    """x is [tokens, heads, head_dim]."""
    if rope is None:
        return x
    if torch.compiler.is_compiling():  # Inductor fuses it, and torch 2.11 loses _Rope's gradient
        return _rotate(x, *rope, 1)
    rotated: Tensor = _Rope.apply(x, *rope)
    return rotated


class _Rope(torch.autograd.Function):
    """Its backward is the inverse rotation, which needs half as many kernels as autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(gradient, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return torch.addcmul(x * cos, swapped, sin, value=direction).to(x.dtype)
