"""A file of torch.save: a zip archive with a pickle, and one uncompressed record per storage."""

import io
import mmap
import pickle
import struct
import zipfile
import zlib
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import BinaryIO

import torch

from checkpoint.errors import CheckpointError
from checkpoint.storage.files import read_file
from checkpoint.storage.regions import Region
from tiletune.distributed.shards import Shape

_CHUNK = 1 << 22


def read_torch_file(path: Path) -> dict[str, Region]:
    """Locate each tensor without reading its values. Refuses a pickle that could run code."""
    _check_archive(path)
    try:
        content = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, and loading those could run "
            "code. Download it again, or save it as a plain dict of tensors."
        ) from error
    except Exception as error:
        raise CheckpointError(f"{path} is damaged ({error}). Download it again.") from error
    if isinstance(content, dict) and isinstance(content.get("model"), dict):
        content = content["model"]
    if not isinstance(content, dict) or any(
        type(value) not in (torch.Tensor, torch.nn.Parameter) for value in content.values()
    ):
        raise CheckpointError(f"{path} is not a dict of plain tensors. Save a full state dict.")
    regions = {}
    for key, tensor in content.items():
        # On the meta device, torch.load notes where in the file each storage begins.
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if start is None:
            raise CheckpointError(f"{key} in {path} has no values. Save it from a real device.")
        offset = start + tensor.storage_offset() * tensor.itemsize
        regions[key] = Region(path, offset, tensor.dtype, tuple(tensor.shape), tensor.stride())
    return regions


def _check_archive(path: Path) -> None:
    if not read_file(path, limit=64).startswith(b"PK"):
        raise CheckpointError(
            f"{path} is not a zip archive, as torch.save writes. Download or save it again."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
    except zipfile.BadZipFile as error:
        raise CheckpointError(f"{path} is truncated. Download it again.") from error
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        raise CheckpointError(f"{path} was compressed again. Rewrite it with torch.save.")


def create_torch_file(
    path: Path, tensors: Mapping[str, tuple[Shape, torch.dtype]]
) -> dict[str, Region]:
    """Write the pickle, and leave a hole for each tensor. Call write_checksums once it is full."""
    longest = max(prod(shape) * dtype.itemsize for shape, dtype in tensors.values())
    # The placeholders share mapped pages that are never touched, so they take no memory.
    pages = {dtype: mmap.mmap(-1, longest) for dtype in {dtype for _, dtype in tensors.values()}}
    placeholders = {
        key: torch.frombuffer(pages[dtype], dtype=dtype, count=prod(shape)).view(shape)
        for key, (shape, dtype) in tensors.items()
    }
    with torch.serialization.skip_data():
        torch.save(placeholders, path)
    return read_torch_file(path)


def write_checksums(path: Path) -> None:
    """Fill in each record's CRC, which torch.save could not compute without the data."""
    with zipfile.ZipFile(path) as archive:
        records, entry = archive.infolist(), archive.start_dir
    with path.open("r+b") as file:
        for record in records:
            checksum = struct.pack("<I", _checksum(file, record))
            if record.flag_bits & 8:  # the record is followed by a signature, then its checksum
                file.seek(4, 1)
            else:
                file.seek(record.header_offset + 14)
            file.write(checksum)
            file.seek(entry + 16)  # the central directory repeats it
            file.write(checksum)
            file.seek(entry + 28)
            entry += 46 + sum(struct.unpack("<3H", file.read(6)))


def verify_torch_file(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    with path.open("rb") as file:
        for record in records:
            # torch.save can be told to leave checksums zero.
            if record.CRC and _checksum(file, record) != record.CRC:
                raise CheckpointError(
                    f"{path} is damaged: {record.filename} fails its checksum. Copy it again."
                )


def seek_record(file: BinaryIO | io.RawIOBase, record: zipfile.ZipInfo) -> int:
    """Go to a record's first byte. Its header ends with the lengths of its name and padding."""
    file.seek(record.header_offset + 26)
    return file.seek(sum(struct.unpack("<2H", file.read(4))), io.SEEK_CUR)


def _checksum(file: BinaryIO, record: zipfile.ZipInfo) -> int:
    """Leaves the file at the record's end."""
    seek_record(file, record)
    checksum = 0
    for done in range(0, record.file_size, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, record.file_size - done)), checksum)
    return checksum
