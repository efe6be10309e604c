"""DCP's .metadata file: which bytes of which file hold each chunk of each tensor."""

import io
import pickle
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from checkpoint.errors import CheckpointError
from dtensor_ext._torch_internals import storage_info
from tiletune.distributed.shards import Shape

INDEX = ".metadata"
_EXPECTED_PACKAGES = ("torch", "pathlib", "collections")


class Chunk(NamedTuple):
    """A slice of a tensor, stored as one torch.save archive inside a data file."""

    offsets: tuple[int, ...]  # of the slice in the tensor
    sizes: Shape
    file: str
    offset: int  # of the archive in the file, in bytes
    length: int


class StoredTensor(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    chunks: list[Chunk]


def encode_index(tensors: Mapping[str, StoredTensor]) -> bytes:
    entries: dict[str, STORAGE_TYPES] = {}
    places = {}
    for name, tensor in tensors.items():
        _check_covered(name, tensor)
        chunk_shapes = [
            ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in tensor.chunks
        ]
        for position, chunk in enumerate(tensor.chunks):
            place = storage_info(chunk.file, chunk.offset, chunk.length)
            places[MetadataIndex(name, chunk.offsets, position)] = place
        properties = TensorProperties(tensor.dtype)
        entries[name] = TensorStorageMetadata(properties, torch.Size(tensor.shape), chunk_shapes)
    metadata = Metadata(entries, {name: (name,) for name in entries}, places, version="1.0.0")
    return pickle.dumps(metadata, protocol=2)


def read_index(folder: Path) -> dict[str, StoredTensor]:
    path = folder / INDEX
    try:
        tensors = _decode(load_inert(path.read_bytes()).state)
    except Exception as error:  # a malformed pickle can raise nearly anything
        raise CheckpointError(
            f"{path} is not the index of a DCP checkpoint of tensors: {error}. "
            "Write the checkpoint again with `tiletune convert`."
        ) from error
    for name, tensor in tensors.items():
        _check_covered(f"{name} in {path}", tensor)
    return tensors


def _decode(metadata: dict[str, Any]) -> dict[str, StoredTensor]:
    places = {
        (key.state["fqn"], key.state.get("offset")): place.state
        for key, place in metadata["storage_data"].items()
    }
    tensors = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if not hasattr(entry, "state"):
            raise ValueError(f"{name} is a pickled object")
        chunks = []
        for slices in entry.state["chunks"]:
            offsets, sizes = slices.state["offsets"], slices.state["sizes"]
            if prod(sizes):
                place = places[name, offsets]
                where = place["relative_path"], place["offset"], place["length"]
                chunks.append(Chunk(offsets, sizes, *where))
        dtype = entry.state["properties"].state[0]
        tensors[name] = StoredTensor(entry.state["size"], dtype, chunks)
    return tensors


def _check_covered(name: str, tensor: StoredTensor) -> None:
    held = sum(prod(chunk.sizes) for chunk in tensor.chunks)
    if held != prod(tensor.shape):
        raise CheckpointError(
            f"The shards of {name} hold {held} values, but its shape is {tensor.shape}. "
            "Every rank of its mesh must take part in the save."
        )


class Inert:
    """Replaces a pickled class or function, so none of its code runs. Records what it was given."""

    arguments: tuple[Any, ...]
    state: Any

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in _EXPECTED_PACKAGES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which DCP does not use")
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return Inert

    def persistent_load(self, reference: Any) -> Any:
        return reference


def load_inert(content: bytes) -> Any:
    """Unpickle without running code. All but builtin values, dtypes and sizes becomes an Inert."""
    return _InertUnpickler(io.BytesIO(content)).load()
