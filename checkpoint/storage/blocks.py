"""Where the boxes of a model's tensor lie in a format's files.

A format only lists blocks. Reading and writing both follow that list, so they are inverses.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import torch

from checkpoint.errors import CheckpointError
from checkpoint.ranks.boxes import Box, Shape, box_shape, overlap, relative_box
from checkpoint.storage.regions import Region

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Block:
    box: Box
    copies: tuple[Region, ...]  # the first is read, and all are written


Blocks = Mapping[str, Sequence[Block]]


def stored_dtype(blocks: Sequence[Block]) -> torch.dtype:
    return reduce(torch.promote_types, {block.copies[0].dtype for block in blocks})


def read_box(blocks: Sequence[Block], box: Box) -> torch.Tensor:
    """What no block covers is zero."""
    values = torch.empty(box_shape(box), dtype=stored_dtype(blocks), device="cpu")
    parts = [(block.copies[0][inside], values[part]) for block, inside, part in _cut(blocks, box)]
    if sum(part.numel() for _, part in parts) < values.numel():
        values.zero_()
    for region, part in parts:
        region.read_into(part)
    return values


def write_box(blocks: Sequence[Block], box: Box, values: torch.Tensor) -> None:
    for block, inside, part in _cut(blocks, box):
        for region in block.copies:
            region[inside].write(values[part])


def _cut(blocks: Sequence[Block], box: Box) -> Iterator[tuple[Block, Box, Box]]:
    """Each block that meets the box, with what they share as seen from either."""
    for block in blocks:
        if shared := overlap(block.box, box):
            yield block, relative_box(shared, block.box), relative_box(shared, box)


def check_tensors(
    stored: Mapping[str, Region], expected: Mapping[str, Shape], place: Path, stated_by: str
) -> None:
    """Refuse an unknown, missing, misshapen or quantized tensor."""
    missing = [key for key in expected if key not in stored]
    unknown = [key for key in stored if key not in expected]
    if missing or unknown:
        faults = [f"lacks {_some(missing)}"] if missing else []
        faults += [f"has the unknown {_some(unknown)}"] if unknown else []
        raise CheckpointError(
            f"{place} {' and '.join(faults)}. Use the complete, unquantized weights of the "
            f"model that {stated_by} describes."
        )
    for key, shape in expected.items():
        region = stored[key]
        if region.shape != shape:
            raise CheckpointError(
                f"{key} in {region.path} has shape {list(region.shape)}, but {stated_by} implies "
                f"{list(shape)}. Restore the settings that came with these weights."
            )
        if region.dtype not in FLOAT_DTYPES:
            raise CheckpointError(
                f"{key} in {region.path} is {region.dtype}. Use the unquantized checkpoint."
            )


def _some(keys: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(keys) - shown} more" if len(keys) > shown else ""
    return f"tensor{'s' * (len(keys) > 1)} {', '.join(keys[:shown])}{rest}"
