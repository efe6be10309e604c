"""A tensor's place in a file, read and written without touching any other byte."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Self

import torch

from checkpoint.errors import CheckpointError
from checkpoint.ranks.boxes import Box, Shape
from checkpoint.ranks.pulse import beat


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

    def __getitem__(self, box: Box) -> Self:
        """Slices of the leading dims. They may have steps."""
        offset, shape, strides = self.offset, list(self.shape), list(self.strides)
        for dim, cut in enumerate(box):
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
                        beat()
            finally:
                os.close(descriptor)
        except OSError as error:
            raise CheckpointError(f"Cannot {verb} {self.path}: {error.strerror}.") from error

    def _runs(self, memory: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Each stretch that is contiguous in the file: its offset, and its part of `memory`."""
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
