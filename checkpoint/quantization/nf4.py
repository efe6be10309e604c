"""Blockwise NF4. Each block of the flattened matrix has 4-bit codes and an absmax scale."""

import logging
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.distributed.shards import Slices


@dataclass(frozen=True)
class QuantConfig:
    kind: str = "nf4"
    block: int = 64
    # A scale is the magnitude of one weight, so the weights' own dtype holds it exactly.
    scale_dtype: torch.dtype = torch.float32

    @property
    def bytes_per_value(self) -> float:
        return 0.5 + self.scale_dtype.itemsize / self.block


class Quantized(NamedTuple):
    codes: Tensor  # [blocks, block / 2], uint8
    scales: Tensor  # [blocks]


NF4 = QuantConfig()


def nf4_of(stored: torch.dtype) -> QuantConfig:
    return replace(NF4, scale_dtype=stored) if stored.itemsize == 2 else NF4


@cache
def kernels() -> Any:
    """Import bitsandbytes lazily, since the import takes a second and initializes CUDA."""
    # Hide the `kernels` package, with which it asks the hub for a CPU kernel that is never used.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    theirs = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if theirs:
            sys.modules["kernels"] = theirs
    return torch.ops.bitsandbytes


def quantize(values: Tensor) -> Quantized:
    """Quantize to NF4. The number of values must be a multiple of the block size."""
    codes, scales = kernels().quantize_4bit(values.contiguous(), NF4.block, NF4.kind, torch.uint8)
    return Quantized(codes.view(len(scales), -1), scales)


def dequantize(packed: Quantized, quant: QuantConfig, dtype: torch.dtype) -> Tensor:
    """Returns [blocks, block]. Call `kernels()` first: torch.compile cannot trace that call."""
    shape = (len(packed.scales), quant.block)
    values: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        packed.codes.view(-1, 1), packed.scales.float(), quant.block, quant.kind, shape, dtype
    )
    return values


def covering_blocks(slices: Slices, width: int, quant: QuantConfig) -> slice:
    """The blocks that overlap the rows of `slices`, in a matrix with `width` columns."""
    return slice(slices[0].start * width // quant.block, -(-slices[0].stop * width // quant.block))


def dequantize_slices(
    covering: Quantized, slices: Slices, width: int, quant: QuantConfig, dtype: torch.dtype
) -> Tensor:
    kernels()
    rows, start = slices[0].stop - slices[0].start, slices[0].start * width % quant.block
    flat = dequantize(covering, quant, dtype).flatten()
    return flat[start : start + rows * width].view(rows, width)[:, slices[1]]
