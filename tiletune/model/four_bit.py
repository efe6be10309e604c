"""A frozen linear layer in 4 bits, which is restored for one product at a time."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.four_bit.packing import Packed, Packing, kernels, restore


class FourBitLinear(nn.Module):
    """Its codes and scales are raw bytes under the compute dtype, which FSDP gathers uncast."""

    def __init__(self, layer: nn.Linear, packing: Packing, dtype: torch.dtype) -> None:
        super().__init__()
        kernels()
        packing = held_packing(packing, dtype)
        self.packing, blocks = packing, layer.in_features // packing.block
        row_bytes = layer.in_features // 2, blocks * packing.scale_dtype.itemsize
        self.weight, self.scales = (
            nn.Parameter(torch.empty(layer.out_features, n // dtype.itemsize, dtype=dtype), False)
            for n in row_bytes
        )
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return four_bit_linear(x, self.weight, self.scales, self.bias, self.packing)


def held_packing(packing: Packing, dtype: torch.dtype) -> Packing:
    """A scale fills whole elements of the compute dtype, so that TP can cut between any two."""
    fills = packing.scale_dtype.itemsize >= dtype.itemsize
    return packing if fills else replace(packing, scale_dtype=torch.float32)


def as_packed(weight: Tensor, scales: Tensor, packing: Packing) -> Packed:
    """The layer's two tensors under their real dtypes, still [rows, ...]."""
    return Packed(weight.view(torch.uint8), scales.view(packing.scale_dtype))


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
        return F.linear(x, _restored(weight, scales, packing), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales = ctx.saved_tensors
        return gradient @ _restored(weight, scales, ctx.packing), None, None, None, None


def _restored(weight: Tensor, scales: Tensor, packing: Packing) -> Tensor:
    codes, magnitudes = as_packed(weight, scales, packing)
    return restore(Packed(codes, magnitudes.flatten()), packing, weight.dtype).view(len(weight), -1)
