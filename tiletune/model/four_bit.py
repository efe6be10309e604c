"""A frozen linear layer in 4 bits, which is restored for one product at a time."""

import torch
from torch import Tensor, nn

from checkpoint.four_bit.packing import Packing, kernels
from tiletune.model.frozen_linear import Operands, frozen_linear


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
        return frozen_linear(x, [self.operands()])[0]

    def operands(self) -> Operands:
        return Operands(self.weight, self.scales, self.bias, packing=self.packing)
