"""A matrix is flattened and cut into blocks. Each has 4-bit codes, and its largest magnitude."""

import logging
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.distributed.shards import Box


@dataclass(frozen=True)
class Packing:
    kind: str = "nf4"
    block: int = 64
    # The narrowest that holds a scale exactly. Each is one of the values that were rounded.
    scale_dtype: torch.dtype = torch.float32

    @property
    def bytes_per_value(self) -> float:
        return 0.5 + self.scale_dtype.itemsize / self.block


class Packed(NamedTuple):
    codes: Tensor  # [blocks, block / 2], uint8
    scales: Tensor  # [blocks]


NF4 = Packing()


def nf4_of(stored: torch.dtype) -> Packing:
    return replace(NF4, scale_dtype=stored) if stored.itemsize == 2 else NF4


@cache
def kernels() -> Any:
    """Only now, since the import takes a second and starts CUDA."""
    # On some CPUs it asks the hub, through the package `kernels`, for one that we never call.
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


def quantize(values: Tensor) -> Packed:
    """Whole blocks, to NF4."""
    codes, scales = kernels().quantize_4bit(values.contiguous(), NF4.block, NF4.kind, torch.uint8)
    return Packed(codes.view(len(scales), -1), scales)


def restore(packed: Packed, packing: Packing, dtype: torch.dtype) -> Tensor:
    """[blocks, block], once `kernels` has been called. torch.compile cannot trace that call."""
    shape = (len(packed.scales), packing.block)
    values: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        packed.codes.view(-1, 1), packed.scales.float(), packing.block, packing.kind, shape, dtype
    )
    return values


def covering_blocks(box: Box, width: int, packing: Packing) -> slice:
    """Of a matrix that is `width` wide: those that hold any part of the box's rows."""
    return slice(box[0].start * width // packing.block, -(-box[0].stop * width // packing.block))


def restore_box(
    covering: Packed, box: Box, width: int, packing: Packing, dtype: torch.dtype
) -> Tensor:
    kernels()
    rows, start = box[0].stop - box[0].start, box[0].start * width % packing.block
    flat = restore(covering, packing, dtype).flatten()
    return flat[start : start + rows * width].view(rows, width)[:, box[1]]
