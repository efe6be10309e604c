"""One rank's box of a matrix in 4 bits: those that the source holds, or else rounded now.

Blocks are always those of the whole matrix, so every mesh gets the same values.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from checkpoint.four_bit.packing import NF4, Packed, Packing, covering_blocks, quantize, restore_box
from checkpoint.four_bit.stored import FourBitSource
from checkpoint.ranks.boxes import Box, Shape
from checkpoint.source import Source

_VALUES_AT_ONCE = 2**22


def load_packed(
    source: Source, name: str, shape: Shape, box: Box, into: Packed, device: torch.device
) -> None:
    """The box's columns are whole blocks. `into` is [rows, columns / 2] and [rows, blocks]."""
    for own, part in _pieces(box, shape):
        if isinstance(source, FourBitSource):
            block = source.matrices[name].packing.block
            blocks = slice(part[1].start // block, part[1].stop // block)
            rows = _covering(source, name, shape, part, device)[0]
            packed = Packed(*(x.unflatten(0, (-1, shape[1] // block))[:, blocks] for x in rows))
        else:
            packed = quantize(source.read(name, part).to(device, source.dtypes[name]))
        for target, values in zip(into, packed, strict=True):
            target[own].copy_(values.reshape(target[own].shape))


def load_restored(
    source: Source, name: str, shape: Shape, box: Box, into: torch.Tensor, device: torch.device
) -> None:
    """Any box, rounded to 4 bits and restored."""
    for own, part in _pieces(box, shape):
        covering, packing = _covering(source, name, shape, part, device)
        into[own].copy_(restore_box(covering, part, shape[1], packing, into.dtype))


def _pieces(box: Box, shape: Shape) -> Iterator[tuple[slice, Box]]:
    """A few rows at a time: counted within the box, and as a box."""
    (rows, columns), step = box, max(_VALUES_AT_ONCE // shape[1], 1)
    for start in range(rows.start, rows.stop if columns.start < columns.stop else 0, step):
        stop = min(start + step, rows.stop)
        yield slice(start - rows.start, stop - rows.start), (slice(start, stop), columns)


def _covering(
    source: Source, name: str, shape: Shape, box: Box, device: torch.device
) -> tuple[Packed, Packing]:
    height, width = shape
    if isinstance(source, FourBitSource):
        matrix = source.matrices[name]
        return matrix.read(covering_blocks(box, width, matrix.packing)), matrix.packing
    blocks = covering_blocks(box, width, NF4)
    start, stop = blocks.start * NF4.block, blocks.stop * NF4.block
    rows = slice(start // width, min(-(-stop // width), height))
    flat = source.read(name, (rows, slice(0, width))).flatten()[start % width :][: stop - start]
    padded = F.pad(flat, (0, stop - start - len(flat)))
    return quantize(padded.to(device, source.dtypes[name])), NF4
