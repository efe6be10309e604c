"""The header of a safetensors file: an 8-byte length, then JSON with each tensor's offsets."""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path

import torch

from checkpoint.errors import CheckpointError
from checkpoint.storage.files import read_file
from checkpoint.storage.regions import Region, row_major_strides
from tiletune.distributed.shards import Shape

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "U8": torch.uint8,
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, Region]:
    length = int.from_bytes(read_file(path, limit=64)[:8], "little")
    size, start = path.stat().st_size, 8 + length
    if length > _LONGEST_HEADER:
        raise CheckpointError(f"{path} is not a safetensors file. Download it again.")
    _check_size(path, size, start)
    try:
        header = json.loads(read_file(path, limit=start)[8:])
        header.pop("__metadata__", None)
        regions, end = {}, start
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(
                    f"{key} in {path} is {entry['dtype']}. Use the unquantized checkpoint."
                )
            shape = tuple(entry["shape"])
            region = Region(path, end, _DTYPES[entry["dtype"]], shape, row_major_strides(shape))
            if entry["data_offsets"] != [end - start, region.end - start]:
                raise ValueError(f"{key} is misplaced")
            regions[key], end = region, region.end
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} has a damaged header ({error}). Download it again."
        ) from error
    _check_size(path, size, end)
    return regions


def _check_size(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise CheckpointError(
            f"{path} is truncated: it has {size:,} bytes and needs {needed:,}. Download it again."
        )


def create_safetensors(
    path: Path, tensors: Mapping[str, tuple[Shape, torch.dtype]]
) -> dict[str, Region]:
    """Write the header, and leave a hole for each tensor."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Widest dtype first keeps every tensor aligned, and the format allows no gaps.
    for key, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].itemsize):
        start, end = end, end + prod(shape) * dtype.itemsize
        header[key] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return read_safetensors(path)
