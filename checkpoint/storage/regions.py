"""Where a tensor's bytes are in files, and reading or writing only the bytes of one slice.

A format just lists each tensor's segments. Reads and writes use the same list, so they round-trip.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import prod
from pathlib import Path
from typing import Self

import torch

from checkpoint.errors import CheckpointError
from tiletune.distributed.shards import Shape, Slices, overlap, relative_slices, shape_of

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class Region:
    path: Path
    offset: int  # bytes
    dtype: torch.dtype
    shape: Shape
    strides: tuple[int, ...]  # elements

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def end(self) -> int:
        return self.offset + self.span * self.dtype.itemsize

    def __getitem__(self, slices: Slices) -> Self:
        """Slices of the leading dims. They may have steps."""
        offset, shape, strides = self.offset, list(self.shape), list(self.strides)
        for dim, cut in enumerate(slices):
            kept = range(shape[dim])[cut]
            offset += kept.start * strides[dim] * self.dtype.itemsize
            shape[dim], strides[dim] = len(kept), strides[dim] * kept.step
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))

    def unflattened(self, shape: Shape) -> Self:
        """The same [rows, columns] region, with its columns split into `shape[1:]`."""
        inner = (stride * self.strides[1] for stride in row_major_strides(shape[1:]))
        return replace(self, shape=shape, strides=(self.strides[0], *inner))

    def read(self) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(values)
        return values

    def read_into(self, values: torch.Tensor) -> None:
        if values.dtype != self.dtype or not values.is_contiguous():
            values.copy_(self.read())
        elif self.shape[-1] > 1 and self.strides[-1] != 1:
            # A transposed tensor would take a system call per element.
            stored = replace(self, shape=(self.span,), strides=(1,)).read()
            values.copy_(stored.as_strided(self.shape, self.strides))
        else:
            self._transfer(values, os.O_RDONLY)

    def write(self, values: torch.Tensor) -> None:
        # Write-only, or an NFS client may write back whole pages over another node's bytes.
        self._transfer(values.contiguous().to("cpu", self.dtype), os.O_WRONLY)

    def _transfer(self, values: torch.Tensor, mode: int) -> None:
        move, verb = (os.preadv, "read") if mode == os.O_RDONLY else (os.pwritev, "write")
        try:
            descriptor = os.open(self.path, mode)
            try:
                for offset, run in self._runs(raw_bytes(values)):
                    while run:  # one call moves at most 2 GB
                        moved = move(descriptor, [run], offset)
                        if not moved:
                            raise CheckpointError(f"{self.path} is truncated. Copy it again.")
                        offset, run = offset + moved, run[moved:]
            finally:
                os.close(descriptor)
        except OSError as error:
            raise CheckpointError(f"Cannot {verb} {self.path}: {error.strerror}.") from error

    def _runs(self, memory: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Each contiguous byte range in the file, as (file offset, matching part of `memory`)."""
        outer, length = len(self.shape), 1
        while outer and (self.strides[outer - 1] == length or self.shape[outer - 1] == 1):
            outer -= 1
            length *= self.shape[outer]
        itemsize = self.dtype.itemsize
        length *= itemsize
        steps = (
            [index * self.strides[dim] * itemsize for index in range(self.shape[dim])]
            for dim in range(outer)
        )
        for count, distances in enumerate(product(*steps)):
            yield self.offset + sum(distances), memory[count * length : (count + 1) * length]


@dataclass(frozen=True)
class Segment:
    slices: Slices
    copies: tuple[Region, ...]  # the first is read, and all are written


Segments = Mapping[str, Sequence[Segment]]


def stored_dtype(segments: Sequence[Segment]) -> torch.dtype:
    return reduce(torch.promote_types, {segment.copies[0].dtype for segment in segments})


def read_slices(segments: Sequence[Segment], slices: Slices) -> torch.Tensor:
    """Elements that no segment covers are zero."""
    values = torch.empty(shape_of(slices), dtype=stored_dtype(segments), device="cpu")
    parts = [
        (segment.copies[0][inside], values[part])
        for segment, inside, part in _cut(segments, slices)
    ]
    if sum(part.numel() for _, part in parts) < values.numel():
        values.zero_()
    for region, part in parts:
        region.read_into(part)
    return values


def write_slices(segments: Sequence[Segment], slices: Slices, values: torch.Tensor) -> None:
    for segment, inside, part in _cut(segments, slices):
        for region in segment.copies:
            region[inside].write(values[part])


def _cut(segments: Sequence[Segment], slices: Slices) -> Iterator[tuple[Segment, Slices, Slices]]:
    """Each segment that overlaps `slices`, with the overlap relative to it and to `slices`."""
    for segment in segments:
        if shared := overlap(segment.slices, slices):
            yield segment, relative_slices(shared, segment.slices), relative_slices(shared, slices)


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
    noun = "tensors" if len(keys) > 1 else "tensor"
    return f"{noun} {', '.join(keys[:shown])}{rest}"
