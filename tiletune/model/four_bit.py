"""A frozen linear layer in 4 bits, which is restored for one product at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.four_bit.packing import Packed, Packing, kernels, restore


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
        return F.linear(x, _restored(weight, scales, packing, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales = ctx.saved_tensors
        return gradient @ _restored(weight, scales, ctx.packing, gradient.dtype), *[None] * 4


def _restored(weight: Tensor, scales: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    packed = Packed(weight, scales.view(packing.scale_dtype).flatten())
    return restore(packed, packing, dtype).view(len(weight), -1)
