"""RoPE, with a head's two halves paired as in Hugging Face checkpoints."""

from typing import Any

import torch
from torch import Tensor

from checkpoint.spec import TextSpec

# Each [tokens, 1, head_dim], fp32. The sines of a head's first half are negated.
CosSin = tuple[Tensor, Tensor]


def llama_rope(spec: TextSpec, position_ids: Tensor) -> CosSin:
    exponents = torch.arange(0, spec.head_dim, 2, device=position_ids.device) / spec.head_dim
    frequencies = 1.0 / spec.rope_theta**exponents
    if scaling := spec.rope_scaling:
        kept = scaling.share_kept(frequencies)
        frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    angles = position_ids[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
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
