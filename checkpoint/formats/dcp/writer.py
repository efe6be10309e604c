"""Writes DCP's data files, with no replica written twice, and then the index and the manifest.

torch's own writer needs all tensors at once and keeps them until its file is closed. This one
streams, and computes the checksum on the way.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import IO, NamedTuple, cast

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.tensor import DTensor

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.index import INDEX, Chunk, StoredTensor, encode_index
from checkpoint.formats.dcp.manifest import FileRecord, Manifest, write_manifest, write_recorded
from tiletune.distributed.collectives import Group, all_or_none, rank_and_size
from tiletune.distributed.shards import Shape, local_slices, shape_of

ASSETS = "assets"


class LocalChunk(NamedTuple):
    """The slice of a tensor that one rank holds. Replicas compare equal."""

    name: str
    shape: Shape
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: Shape


# A data file's chunks, with the byte offset and length of each.
Contents = tuple[tuple[LocalChunk, int, int], ...]


@dataclass(frozen=True)
class WrittenFile:
    name: str
    record: FileRecord
    contents: Contents


def local_chunk(name: str, tensor: torch.Tensor, local: torch.Tensor) -> LocalChunk:
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    if not any(placement.is_partial() for placement in placements):
        slices = local_slices(tensor)
        offsets, sizes = tuple(span.start for span in slices), shape_of(slices)
        if local.shape == sizes or local.numel() == prod(sizes) == 0:
            return LocalChunk(name, tuple(tensor.shape), tensor.dtype, offsets, sizes)
    raise CheckpointError(
        f"{name} is placed as {placements} with local shape {tuple(local.shape)}, "
        "which is no box of it. Redistribute it to Shard or Replicate first."
    )


def assign_writers(held: Sequence[Iterable[LocalChunk]], loads: list[int]) -> dict[LocalChunk, int]:
    """Give each chunk to the least loaded rank that holds it, and add its bytes to `loads`."""
    holders: dict[LocalChunk, list[int]] = {}
    for rank, chunks in enumerate(held):
        for chunk in chunks:
            holders.setdefault(chunk, []).append(rank)
    writers = {}
    for chunk, ranks in holders.items():
        writers[chunk] = min(ranks, key=loads.__getitem__)
        loads[writers[chunk]] += prod(chunk.sizes) * chunk.dtype.itemsize
    return writers


class DataFile:
    """One rank's `.distcp` file: one torch.save archive per chunk, concatenated."""

    def __init__(self, folder: Path, rank: int, number: int = 0) -> None:
        self._path = folder / f"__{rank}_{number}.distcp"
        self._file = self._path.open("xb")
        self._digest = xxhash.xxh3_128()
        self._size = 0
        self._contents: list[tuple[LocalChunk, int, int]] = []
        self._failure: OSError | None = None

    def append(self, chunk: LocalChunk, values: torch.Tensor) -> None:
        start = self._size
        if values.numel():
            values = values.to("cpu", chunk.dtype).contiguous()
            if values.untyped_storage().nbytes() != values.nbytes:
                values = values.clone()  # torch.save would write all of a view's storage
            torch.save(values, cast(IO[bytes], self))
        self._raise_failure()
        self._contents.append((chunk, start, self._size - start))

    def write(self, block: bytes) -> int:
        """Called by torch.save, which would mask an OSError. So the error is raised later."""
        if self._failure is None:
            try:
                self._file.write(block)
            except OSError as error:
                self._failure = error
        self._digest.update(block)
        self._size += len(block)
        return len(block)

    def flush(self) -> None:
        """A no-op: torch.save calls this after every chunk, and `finish` flushes once."""

    def finish(self) -> WrittenFile:
        try:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
        except OSError as error:
            self._failure = error
        self._raise_failure()
        record = FileRecord(self._size, self._digest.hexdigest())
        return WrittenFile(self._path.name, record, tuple(self._contents))

    def close(self) -> None:
        """Release the file after a failure, dropping what could not be written."""
        self._file.raw.close()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise OSError(self._failure.errno, self._failure.strerror, str(self._path))


def complete_folder(
    folder: Path, files: list[WrittenFile], manifest: Manifest, assets: Assets, group: Group = None
) -> None:
    """Collective. Rank 0 adds the index of every rank's `files`, the assets and the manifest."""
    rank, ranks = rank_and_size(group)
    gathered = [files] * ranks
    if ranks > 1:
        dist.gather_object(files, gathered if rank == 0 else None, group=group, group_dst=0)
    with all_or_none(group):
        if rank == 0:
            everything = [file for files in gathered for file in files]
            small = {f"{ASSETS}/{name}": content for name, content in assets.files.items()}
            small[INDEX] = _index_of(tuple((file.name, file.contents) for file in everything))
            records = {name: write_recorded(folder / name, data) for name, data in small.items()}
            records |= {file.name: file.record for file in everything}
            write_manifest(folder, replace(manifest, files=records))


# Cached: every save of a run has the same index, and for 64 ranks it holds the GIL for seconds.
@lru_cache(maxsize=1)
def _index_of(files: tuple[tuple[str, Contents], ...]) -> bytes:
    tensors: dict[str, StoredTensor] = {}
    for file, contents in files:
        for chunk, offset, length in contents:
            tensor = tensors.setdefault(chunk.name, StoredTensor(chunk.shape, chunk.dtype, []))
            if length:
                tensor.chunks.append(Chunk(chunk.offsets, chunk.sizes, file, offset, length))
    return encode_index(tensors)
