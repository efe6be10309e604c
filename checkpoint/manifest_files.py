"""Sizes and checksums of a checkpoint's files, and what it means when one differs."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import xxhash

from checkpoint.errors import CheckpointError

_BLOCK_BYTES = 1 << 22
_LFS_POINTER = b"version https://git-lfs"


class DamagedCheckpoint(CheckpointError):
    """A file no longer holds what was written to it."""

    def __init__(self, path: Path, fault: str, remedy: str = "Restore it from a copy.") -> None:
        super().__init__(path, fault, remedy)
        self.finding = f"{path} {fault}."
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}"


@dataclass(frozen=True)
class FileRecord:
    size: int
    xxh3_128: str


def write_recorded(path: Path, content: bytes) -> FileRecord:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return FileRecord(len(content), xxhash.xxh3_128_hexdigest(content))


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise DamagedCheckpoint(
            path, "is a Git LFS pointer, not the file itself", "Run `git lfs pull` there."
        )


def check_file(path: Path, record: FileRecord) -> None:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != record.size:
                refuse_lfs_pointer(path, file.read(len(_LFS_POINTER)))
                fault = "is truncated" if size < record.size else "has grown"
                raise DamagedCheckpoint(path, f"{fault}: {size} bytes instead of {record.size}")
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    except FileNotFoundError:
        raise DamagedCheckpoint(path, "is missing") from None
    except OSError as error:
        if error.errno == errno.EIO:
            raise DamagedCheckpoint(path, f"cannot be read ({error.strerror})") from error
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    if digest.hexdigest() != record.xxh3_128:
        raise DamagedCheckpoint(path, "is corrupt: its checksum does not match")


def share_of(files: Mapping[str, FileRecord], rank: int, ranks: int) -> list[str]:
    """The files that one rank checks, so that all read about as many bytes."""
    loads = [0] * ranks
    share = []
    for name in sorted(files, key=lambda name: (-files[name].size, name)):
        idlest = loads.index(min(loads))
        loads[idlest] += files[name].size
        if idlest == rank:
            share.append(name)
    return share
