"""manifest.json: a DCP folder's model spec, and the size and checksum of each file.

docs/resuming.md specifies the file. Every release must keep reading version 1.
"""

import errno
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import xxhash

from checkpoint.errors import CheckpointError
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import is_lfs_pointer, refuse_lfs_pointer
from tiletune.distributed.collectives import Group, all_gather_objects, all_or_none, rank_and_size
from tiletune.models.registry import spec_from_json

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
_BLOCK_BYTES = 1 << 22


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


def check_file(path: Path, record: FileRecord) -> None:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != record.size:
                if is_lfs_pointer(file.read(64)):  # as damage, so that resume skips this step
                    raise DamagedCheckpoint(path, "is a Git LFS pointer", "Run `git lfs pull`.")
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


def files_for_rank(files: Mapping[str, FileRecord], rank: int, ranks: int) -> list[str]:
    """The files that `rank` verifies, balanced by size across the ranks."""
    loads = [0] * ranks
    names = []
    for name in sorted(files, key=lambda name: (-files[name].size, name)):
        least_loaded = loads.index(min(loads))
        loads[least_loaded] += files[name].size
        if least_loaded == rank:
            names.append(name)
    return names


@dataclass(frozen=True)
class Manifest:
    spec: ModelSpec
    dtypes: Mapping[str, torch.dtype]  # the original checkpoint's, not the stored tensors'
    files: Mapping[str, FileRecord] = field(default_factory=dict)
    progress: dict[str, Any] | None = None  # the trainer's state, in a resumable checkpoint


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {
        "format_version": FORMAT_VERSION,
        "spec": manifest.spec.to_json(),
        "dtypes": {name: str(dtype).split(".")[1] for name, dtype in manifest.dtypes.items()},
        "files": {name: asdict(record) for name, record in sorted(manifest.files.items())},
        "progress": manifest.progress,
    }
    body = json.dumps(fields, indent=1).removeprefix("{\n") + "\n"
    (folder / MANIFEST).write_bytes(_with_checksum(body.encode()))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    fields = _read_fields(path)
    try:
        return Manifest(
            spec_from_json(fields["spec"]),
            {name: _dtype(dtype) for name, dtype in fields["dtypes"].items()},
            {_inside(name): FileRecord(**record) for name, record in fields["files"].items()},
            fields["progress"],
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is not a version {FORMAT_VERSION} manifest ({error!r}). "
            "Write the checkpoint again with `tiletune convert`."
        ) from error


def verified_manifest(folder: Path, group: Group = None) -> Manifest:
    """Collective. Check every file, each on one rank. All ranks raise the same error."""
    damage = None
    with all_or_none(group):
        try:
            manifest = read_manifest(folder)
            for name in files_for_rank(manifest.files, *rank_and_size(group)):
                check_file(folder / name, manifest.files[name])
        except DamagedCheckpoint as error:
            damage = error
    for found in all_gather_objects(damage, group):
        if found is not None:
            raise found
    return manifest


def _with_checksum(body: bytes) -> bytes:
    """The first line is the checksum of all the others, in every format version."""
    return b'{"checksum": "%s",\n%s' % (xxhash.xxh3_128_hexdigest(body).encode(), body)


def _read_fields(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        remedy = "Restore it from a copy. Only DCP folders that tiletune wrote have one."
        raise DamagedCheckpoint(path, "is missing", remedy) from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    refuse_lfs_pointer(path, content)
    try:
        fields: dict[str, Any] = json.loads(content)
        version = int(fields["format_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(path, f"is truncated or corrupt ({error})") from error
    newer = f"has format version {version}, newer than the {FORMAT_VERSION} this release reads"
    if content != _with_checksum(content.partition(b"\n")[2]):
        fault = "is corrupt: its checksum does not match"
        if version > FORMAT_VERSION:
            remedy = "Restore it from a copy, or upgrade tiletune."
            raise DamagedCheckpoint(path, f"{fault}, and it {newer}", remedy)
        raise DamagedCheckpoint(path, fault)
    if version > FORMAT_VERSION:
        raise CheckpointError(f"{path} {newer}. Upgrade tiletune.")
    return fields


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    return dtype


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name} lies outside the checkpoint")
    return name
