"""Frozen linear layers, plain or 4-bit, fused with their LoRA adapters into one autograd node.

Unlike plain autograd, it reads the input once for all the A matrices. The memory-bound LoRA product
is written first, and the compute-bound frozen product accumulates onto it with addmm_.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpoint.quantization.nf4 import QuantConfig, Quantized, dequantize, kernels

CPU_VALUES_AT_ONCE = 2**20


class Operands(NamedTuple):
    """One layer's tensors and constants. In one call, either all layers have LoRA or none has."""

    weight: Tensor  # [out, in], or its 4-bit codes
    scales: Tensor | None  # of the codes, as bytes
    bias: Tensor | None
    lora_a: Tensor | None = None  # [rank, in]
    lora_b: Tensor | None = None  # [out, rank]
    quant: QuantConfig | None = None
    lora_scale: float = 1.0


_TENSORS = 5  # the number of leading fields of Operands that are tensors


def frozen_linear(x: Tensor, layers: Sequence[Operands]) -> Sequence[Tensor]:
    """Each layer's output for x, [tokens, in]."""
    tensors = [tensor for layer in layers for tensor in layer[:_TENSORS]]
    constants = [layer[_TENSORS:] for layer in layers]
    outputs: Sequence[Tensor] = _FrozenLinear.apply(x, constants, *tensors)
    return outputs


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, constants: Any, *tensors: Any) -> tuple[Tensor, ...]:
        layers = _operands(tensors, constants)
        factors = [layer.lora_a for layer in layers if layer.lora_a is not None]
        lora_a = hidden = None
        if factors:
            lora_a = torch.cat(factors) if len(factors) > 1 else factors[0]
            hidden = x @ lora_a.T  # [tokens, the ranks' sum]
        ctx.constants = constants
        ctx.save_for_backward(x if factors else None, lora_a, hidden, *tensors)
        return tuple(
            _frozen(x, layer) if hidden is None else _adapted(x, layer, hidden[:, ranks])
            for layer, ranks in zip(layers, _rank_slices(layers), strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, lora_a, hidden, *tensors = ctx.saved_tensors
        layers = _operands(tensors, ctx.constants)
        grads: list[Tensor | None] = [None] * len(tensors)
        x_grad = None
        if hidden is not None:
            hidden_grad = torch.empty_like(hidden)
            slices = _rank_slices(layers)
            for index, (layer, gradient) in enumerate(zip(layers, gradients, strict=True)):
                assert layer.lora_b is not None
                scaled = {"beta": 0, "alpha": layer.lora_scale}
                _columns(hidden_grad, slices[index]).addmm_(gradient, layer.lora_b, **scaled)
                b_grad = torch.empty_like(layer.lora_b)
                b_grad.addmm_(gradient.T, hidden[:, slices[index]], **scaled)
                grads[index * _TENSORS + 4] = b_grad
            a_grad = hidden_grad.T @ x
            grads[3::_TENSORS] = [a_grad[ranks] for ranks in slices]
            x_grad = hidden_grad @ lora_a if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[0]:
            for layer, gradient in zip(layers, gradients, strict=True):
                for rows, weight in _weight_chunks(layer, gradient.dtype):
                    own = _columns(gradient, rows)
                    x_grad = own @ weight if x_grad is None else x_grad.addmm_(own, weight)
        return x_grad, None, *grads


def _operands(tensors: Sequence[Any], constants: Sequence[Any]) -> list[Operands]:
    return [
        Operands(*tensors[index * _TENSORS : (index + 1) * _TENSORS], *own)
        for index, own in enumerate(constants)
    ]


def _rank_slices(layers: Sequence[Operands]) -> list[slice]:
    ranks = [0 if layer.lora_a is None else layer.lora_a.shape[0] for layer in layers]
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(ranks)])]


def _frozen(x: Tensor, layer: Operands) -> Tensor:
    bias = layer.bias
    parts = [
        F.linear(x, weight, bias if bias is None or rows is None else bias[rows])
        for rows, weight in _weight_chunks(layer, x.dtype)
    ]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _adapted(x: Tensor, layer: Operands, hidden: Tensor) -> Tensor:
    assert layer.lora_b is not None
    if layer.bias is None:
        output = x.new_empty(x.shape[0], layer.weight.shape[0])
        output.addmm_(hidden, layer.lora_b.T, beta=0, alpha=layer.lora_scale)
    else:
        output = torch.addmm(layer.bias, hidden, layer.lora_b.T, alpha=layer.lora_scale)
    for rows, weight in _weight_chunks(layer, x.dtype):
        _columns(output, rows).addmm_(x, weight.T)
    return output


def _weight_chunks(layer: Operands, dtype: torch.dtype) -> Iterator[tuple[slice | None, Tensor]]:
    """(output features, dequantized weight) in chunks. None stands for all features."""
    weight, scales, quant = layer.weight, layer.scales, layer.quant
    if scales is None or quant is None:
        yield None, weight
        return
    chunks: list[slice | None] = [None]
    if not weight.is_cuda and 2 * weight.numel() > CPU_VALUES_AT_ONCE:
        # On a CPU, dequantizing a whole layer would cost page faults and fragment the heap.
        step = max(CPU_VALUES_AT_ONCE // (2 * weight.shape[1]), 1)
        chunks = [slice(start, start + step) for start in range(0, weight.shape[0], step)]
    for rows in chunks:
        codes, own = (weight, scales) if rows is None else (weight[rows], scales[rows])
        packed = Quantized(codes, own.view(quant.scale_dtype).flatten())
        yield rows, dequantize(packed, quant, dtype).view(codes.shape[0], -1)


def _columns(x: Tensor, columns: slice | None) -> Tensor:
    return x if columns is None else x[:, columns]


class FourBitLinear(nn.Module):
    """A frozen 4-bit linear layer. Both its codes and its scales are stored as uint8.

    FSDP would cast float scales. Even uncast, a CUDA copy rewrites bits that read as NaN.
    """

    def __init__(self, layer: nn.Linear, quant: QuantConfig) -> None:
        super().__init__()
        kernels()
        self.quant, blocks = quant, layer.in_features // quant.block
        self.weight, self.scales = (
            nn.Parameter(torch.empty(layer.out_features, size, dtype=torch.uint8), False)
            for size in (layer.in_features // 2, blocks * quant.scale_dtype.itemsize)
        )
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, [self.operands()])[0]

    def operands(self) -> Operands:
        return Operands(self.weight, self.scales, self.bias, quant=self.quant)
