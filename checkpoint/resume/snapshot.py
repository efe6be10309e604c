"""This rank's chunks of a checkpoint, copied so that training can continue during a save."""

import os
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path

import torch

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.manifest import check_file
from checkpoint.formats.dcp.writer import (
    DataFile,
    LocalChunk,
    WrittenFile,
    assign_writers,
    local_chunk,
)
from tiletune.distributed.collectives import Group, all_gather_objects, all_or_none, rank_and_size
from tiletune.distributed.shards import local_tensor


class Snapshot:
    """`changing` holds copies in reused host buffers, and `frozen` the live tensors themselves."""

    def __init__(self, group: Group) -> None:
        self.changing: dict[LocalChunk, torch.Tensor] = {}
        self.frozen: dict[LocalChunk, torch.Tensor] = {}
        self._group = group
        self._held: list[LocalChunk] = []
        self._mine: list[LocalChunk] = []

    def take(self, tensors: Mapping[str, torch.Tensor], frozen: Collection[str]) -> None:
        """Collective. The tensors not named in `frozen` may change once this returns."""
        frozen = set(frozen)
        with all_or_none(self._group):
            parts = {name: local_tensor(tensor) for name, tensor in tensors.items()}
            held = [local_chunk(name, tensors[name], part) for name, part in parts.items()]
        if any(all_gather_objects(held != self._held, self._group)):
            # Balanced separately, because most saves write only the tensors that change.
            self._mine = self._assign([chunk for chunk in held if chunk.name not in frozen])
            self._mine += self._assign([chunk for chunk in held if chunk.name in frozen])
            self._held = held
        with all_or_none(self._group):
            self._copy(parts, frozen)

    def _assign(self, held: list[LocalChunk]) -> list[LocalChunk]:
        rank, ranks = rank_and_size(self._group)
        writers = assign_writers(all_gather_objects(held, self._group), [0] * ranks)
        return [chunk for chunk in held if writers[chunk] == rank]

    def _copy(self, parts: Mapping[str, torch.Tensor], frozen: set[str]) -> None:
        buffers, self.changing, self.frozen = self.changing, {}, {}
        for chunk in self._mine:
            part = parts[chunk.name]
            if chunk.name in frozen:
                self.frozen[chunk] = part
                continue
            if chunk not in buffers:
                buffers[chunk] = torch.empty(
                    part.shape, dtype=part.dtype, device="cpu", pin_memory=part.is_cuda
                )
            self.changing[chunk] = buffers[chunk].copy_(part, non_blocking=part.is_cuda)
        for device in {part.device for part in parts.values() if part.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


class RankFiles:
    """Writes a rank's data files: changing tensors at every save, and frozen ones twice per run.

    Later saves hard-link the frozen file of the save before last. Consecutive checkpoints thus
    share no bytes, and one flipped bit cannot ruin both. A file's checksum is verified before it
    is linked, so damage does not spread.
    """

    def __init__(self, rank: int, keep: int) -> None:
        self._rank = rank
        self._earlier: deque[tuple[Path, WrittenFile]] = deque(maxlen=min(keep, 2))

    def write(self, staging: Path, destination: Path, snapshot: Snapshot) -> list[WrittenFile]:
        files = [self._write(staging, 0, snapshot.changing)]
        if snapshot.frozen:
            frozen = self._link(staging, list(snapshot.frozen))
            frozen = frozen or self._write(staging, 1, snapshot.frozen)
            self._earlier.append((destination, frozen))
            files.append(frozen)
        return files

    def _write(
        self, folder: Path, number: int, parts: Mapping[LocalChunk, torch.Tensor]
    ) -> WrittenFile:
        with closing(DataFile(folder, self._rank, number)) as file:
            for chunk, values in parts.items():
                file.append(chunk, values)
            return file.finish()

    def _link(self, staging: Path, chunks: list[LocalChunk]) -> WrittenFile | None:
        if len(self._earlier) != self._earlier.maxlen:
            return None
        folder, file = self._earlier[0]
        if [chunk for chunk, _, _ in file.contents] != chunks:
            return None
        try:
            check_file(folder / file.name, file.record)
            os.link(folder / file.name, staging / file.name)
        except (CheckpointError, OSError):  # damaged or gone, or the file system has no links
            return None
        return file
