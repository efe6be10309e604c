"""A frozen linear layer in 4 bits, which is restored for one product at a time."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.four_bit.packing import Packed, Packing, kernels, restore

CPU_VALUES_AT_ONCE = 2**20


class FourBitLinear(nn.Module):
    """Its codes and its scales are both bytes.

    FSDP would cast floats. Even uncast, CUDA's copy of them rewrites any that read as NaN.
    """

    def __init__(self, layer: nn.Linear, packing: Packing) -> None:
        super().__init__()
        kernels()
        self.packing, blocks = packing, layer.in_features // packing.block
        self.weight, self.scales = (
            nn.Parameter(torch.empty(layer.out_features, size, dtype=torch.uint8), False)
            for size in (layer.in_features // 2, blocks * packing.scale_dtype.itemsize)
        )
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return four_bit_linear(x, self.weight, self.scales, self.bias, self.packing)


def four_bit_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, packing: Packing
) -> Tensor:
    output: Tensor = _Product.apply(x, weight, scales, bias, packing)
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, packing: Packing
    ) -> Tensor:
        ctx.packing = packing
        ctx.save_for_backward(weight, scales)
        biases = _pieces(bias, weight) if bias is not None else repeat(None)
        restored = _restored(weight, scales, packing, x.dtype)
        parts = [F.linear(x, rows, own) for rows, own in zip(restored, biases, strict=False)]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales = ctx.saved_tensors
        restored = _restored(weight, scales, ctx.packing, gradient.dtype)
        total = None
        for own, rows in zip(_pieces(gradient, weight, dim=1), restored, strict=True):
            total = own @ rows if total is None else total.addmm_(own, rows)
        return total, None, None, None, None


def _restored(
    weight: Tensor, scales: Tensor, packing: Packing, dtype: torch.dtype
) -> Iterator[Tensor]:
    for codes, own in zip(_pieces(weight, weight), _pieces(scales, weight), strict=True):
        packed = Packed(codes, own.view(packing.scale_dtype).flatten())
        yield restore(packed, packing, dtype).view(len(codes), -1)


def _pieces(x: Tensor, weight: Tensor, dim: int = 0) -> Sequence[Tensor]:
    """Cut as the weight's rows are. A CPU would page a whole layer in, and fragment its heap."""
    if weight.is_cuda or 2 * weight.numel() <= CPU_VALUES_AT_ONCE:
        return [x]
    return torch.split(x, max(CPU_VALUES_AT_ONCE // (2 * weight.shape[1]), 1), dim)
