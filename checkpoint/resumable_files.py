"""One rank's data files in successive checkpoints."""

import os
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import torch

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp_writer import DataFile, Piece, WrittenFile
from checkpoint.manifest_files import check_file
from checkpoint.resumable_snapshot import Snapshot


class RankFiles:
    """Writes what changes at every save, and frozen weights only twice per run.

    Later saves hard-link the frozen file of the save before last. Consecutive checkpoints thus
    share no bytes, and one flipped bit cannot ruin both. A file is checked before it is linked,
    so damage is not handed on.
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

    def _write(self, folder: Path, number: int, parts: Mapping[Piece, torch.Tensor]) -> WrittenFile:
        with closing(DataFile(folder, self._rank, number)) as file:
            for piece, values in parts.items():
                file.append(piece, values)
            return file.finish()

    def _link(self, staging: Path, pieces: list[Piece]) -> WrittenFile | None:
        if len(self._earlier) != self._earlier.maxlen:
            return None
        folder, file = self._earlier[0]
        if [piece for piece, _, _ in file.contents] != pieces:
            return None
        try:
            check_file(folder / file.name, file.record)
            os.link(folder / file.name, staging / file.name)
        except (CheckpointError, OSError):  # damaged or gone, or the file system has no links
            return None
        return file
