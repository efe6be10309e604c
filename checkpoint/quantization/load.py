"""Loads a rank's shard of a matrix in 4 bits, quantizing it unless the source already is.

Quantization blocks are those of the full matrix, so every mesh gets the same values.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from checkpoint.keys import EMBEDDING, HEAD
from checkpoint.quantization.bitsandbytes_folder import FourBitSource
from checkpoint.quantization.nf4 import (
    NF4,
    QuantConfig,
    Quantized,
    covering_blocks,
    dequantize_slices,
    quantize,
)
from checkpoint.source import Description, Source, WrappedSource
from checkpoint.spec import ModelSpec
from tiletune.distributed.shards import Shape, Slices, shape_of
from tiletune.models.registry import POSITION_TABLES, tensor_shapes

_VALUES_AT_ONCE = 2**22
# A config.json flag: LoRA was merged into 4-bit weights. Quantizing again would lose most of it.
_MERGED_INTO_FOUR_BITS = "merged_into_4bit"


def linear_weights(spec: ModelSpec) -> dict[str, Shape]:
    shapes = tensor_shapes(spec).items()
    others = {EMBEDDING, HEAD, *POSITION_TABLES}
    return {n: s for n, s in shapes if len(s) == 2 and n.endswith(".weight") and n not in others}


def is_merged_into_four_bits(model: Description) -> bool:
    return bool(model.assets.settings("config.json").get(_MERGED_INTO_FOUR_BITS))


def marked_as_merged(model: Description, is_merged: bool = True) -> Description:
    if is_merged == is_merged_into_four_bits(model):
        return model
    config = model.assets.settings("config.json") | {_MERGED_INTO_FOUR_BITS: is_merged}
    return replace(model, assets=model.assets.with_settings({"config.json": config}))


def as_nf4(base: Source, kept: Collection[str], device: torch.device) -> Source:
    """The base as QLoRA sees it: linear weights, except `kept`, are quantized and dequantized."""
    if isinstance(base, FourBitSource):
        return base
    shapes = {n: s for n, s in linear_weights(base.description.spec).items() if n not in kept}
    return _Dequantized(base, shapes, device)


@dataclass(frozen=True)
class _Dequantized(WrappedSource):
    shapes: Mapping[str, Shape]
    device: torch.device

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        if name not in self.shapes:
            return self.base.read(name, slices)
        values = torch.empty(shape_of(slices), dtype=torch.float32, device="cpu")
        load_dequantized(self.base, name, self.shapes[name], slices, values, self.device)
        return values


def load_packed(
    source: Source, name: str, shape: Shape, slices: Slices, into: Quantized, device: torch.device
) -> None:
    """`slices` must cover whole blocks. `into` is [rows, columns / 2] and [rows, blocks]."""
    for own, part in _row_chunks(slices, shape):
        if isinstance(source, FourBitSource):
            block = source.matrices[name].quant.block
            blocks = slice(part[1].start // block, part[1].stop // block)
            rows = _covering(source, name, shape, part, device)[0]
            packed = Quantized(*(x.unflatten(0, (-1, shape[1] // block))[:, blocks] for x in rows))
        else:
            packed = quantize(source.read(name, part).to(device, source.dtypes[name]))
        for target, values in zip(into, packed, strict=True):
            target[own].copy_(values.reshape(target[own].shape))


def load_dequantized(
    source: Source,
    name: str,
    shape: Shape,
    slices: Slices,
    into: torch.Tensor,
    device: torch.device,
) -> None:
    """Fill `into` with the quantized and then dequantized values. `slices` may split blocks."""
    for own, part in _row_chunks(slices, shape):
        covering, quant = _covering(source, name, shape, part, device)
        into[own].copy_(dequantize_slices(covering, part, shape[1], quant, into.dtype))


def _row_chunks(slices: Slices, shape: Shape) -> Iterator[tuple[slice, Slices]]:
    """Yield a few rows at a time, as (rows within `slices`, slices of the full matrix)."""
    (rows, columns), step = slices, max(_VALUES_AT_ONCE // shape[1], 1)
    for start in range(rows.start, rows.stop if columns.start < columns.stop else 0, step):
        stop = min(start + step, rows.stop)
        yield slice(start - rows.start, stop - rows.start), (slice(start, stop), columns)


def _covering(
    source: Source, name: str, shape: Shape, slices: Slices, device: torch.device
) -> tuple[Quantized, QuantConfig]:
    height, width = shape
    if isinstance(source, FourBitSource):
        matrix = source.matrices[name]
        return matrix.read(covering_blocks(slices, width, matrix.quant)), matrix.quant
    blocks = covering_blocks(slices, width, NF4)
    start, stop = blocks.start * NF4.block, blocks.stop * NF4.block
    rows = slice(start // width, min(-(-stop // width), height))
    flat = source.read(name, (rows, slice(0, width))).flatten()[start % width :][: stop - start]
    padded = F.pad(flat, (0, stop - start - len(flat)))
    return quantize(padded.to(device, source.dtypes[name])), NF4
