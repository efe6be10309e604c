"""Reads slices of tensors from DCP's data files.

torch's own reader loads each chunk whole to take any part of it. This one finds the values inside
the chunk's archive, so a rank reads only the rows that it needs.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.index import INDEX, Chunk, load_inert, read_index
from checkpoint.formats.dcp.manifest import MANIFEST, Manifest
from checkpoint.storage.torch_file import seek_record
from tiletune.distributed.shards import Slices, overlap, relative_slices, shape_of


class DcpReader:
    """The tensors of a folder whose files have been checked against `manifest`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.tensors = read_index(folder)
        used = {chunk.file for tensor in self.tensors.values() for chunk in tensor.chunks}
        if unlisted := (used | {INDEX}) - set(manifest.files):
            raise CheckpointError(
                f"{folder / MANIFEST} has no checksum for {min(unlisted)}. "
                "Write the checkpoint again with `tiletune convert`."
            )

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        values = torch.empty(shape_of(slices), dtype=self.tensors[name].dtype, device="cpu")
        self.read_into(name, slices, values)
        return values

    def read_into(self, name: str, slices: Slices, target: torch.Tensor) -> None:
        """`target` has the shape of `slices` and the stored dtype, and may be on any device."""
        stored = self.tensors[name]
        if any(span.stop > size for span, size in zip(slices, stored.shape, strict=True)):
            raise CheckpointError(f"{slices} lies outside {name}, whose shape is {stored.shape}.")
        for chunk in stored.chunks:
            ends = zip(chunk.offsets, chunk.sizes, strict=True)
            held = tuple(slice(start, start + size) for start, size in ends)
            shared = overlap(slices, held)
            if shared is None:
                continue
            offsets = [span.start for span in relative_slices(shared, held)]
            path, part = self.folder / chunk.file, target[relative_slices(shared, slices)]
            try:
                with path.open("rb", buffering=0) as file:
                    _read_part(_ChunkFile(file, chunk), offsets, part)
            except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
                raise CheckpointError(
                    f"{name} cannot be read from {path}: {error}. Restore the file from a copy."
                ) from error


class _ChunkFile(io.RawIOBase):
    """One chunk's bytes, as a file of their own."""

    def __init__(self, file: io.FileIO, chunk: Chunk) -> None:
        self.chunk = chunk
        self._file = file
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.chunk.length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self.chunk.length - self._position, 0)]
        self._file.seek(self.chunk.offset + self._position)
        done = 0
        while done < len(view):  # one read returns at most 2 GiB
            count = self._file.readinto(view[done:])
            if not count:
                raise EOFError("the file ends early")
            done += count
        self._position += done
        return done


def _read_part(chunk_file: _ChunkFile, offsets: list[int], target: torch.Tensor) -> None:
    """Fill `target` with the chunk's values, starting at `offsets`."""
    origin, strides = _find_values(chunk_file, target.itemsize)
    first = sum(index * stride for index, stride in zip(offsets, strides, strict=True))
    count = 1 + sum((size - 1) * stride for size, stride in zip(target.shape, strides, strict=True))
    direct = target.is_cpu and target.is_contiguous() and target.stride() == strides
    flat = target.view(-1) if direct else torch.empty(count, dtype=target.dtype, device="cpu")
    chunk_file.seek(origin + first * target.itemsize)
    if chunk_file.readinto(flat.view(torch.uint8).numpy()) != flat.nbytes:
        raise EOFError("the chunk ends early")
    if not direct:
        target.copy_(flat.as_strided(target.shape, strides))


def _find_values(chunk_file: _ChunkFile, itemsize: int) -> tuple[int, tuple[int, ...]]:
    """The byte at which the tensor of a torch.save archive starts, and its strides."""
    with zipfile.ZipFile(chunk_file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    seek_record(chunk_file, entries["data.pkl"])
    tensor = load_inert(chunk_file.read(entries["data.pkl"].file_size))
    (_, _, storage_key, *_), storage_offset, sizes, strides = tensor.arguments[:4]
    if sizes != chunk_file.chunk.sizes:
        raise ValueError(f"a chunk has shape {sizes}, and the index says {chunk_file.chunk.sizes}")
    start = seek_record(chunk_file, entries[f"data/{storage_key}"])
    return start + storage_offset * itemsize, strides
