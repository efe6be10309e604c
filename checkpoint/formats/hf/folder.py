"""Hugging Face folders: config.json, and weights in one file or in shards with an index."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.families.mllama.hf_config import spec_from_config
from checkpoint.families.mllama.hf_keys import newer_key, released_key
from checkpoint.families.mllama.tensors import TILE_TABLES, tensor_shapes
from checkpoint.ranks.boxes import Shape, cell_box, whole_box
from checkpoint.source import BlockSource, Description
from checkpoint.spec import ModelSpec, slots_of_cells
from checkpoint.storage.blocks import Block, Blocks, check_tensors
from checkpoint.storage.files import read_settings, settings_bytes
from checkpoint.storage.regions import Region
from checkpoint.storage.safetensors_file import create_safetensors, read_safetensors
from checkpoint.storage.torch_file import read_torch_file

SHARD_BYTES = 5_000_000_000
_INDEX = ".index.json"
# In the order in which transformers looks for them.
_ENTRIES = tuple(
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", _INDEX)
)


def has_hf_weights(folder: Path) -> bool:
    """True for an incomplete download too, so that opening it names what is missing."""
    shards = folder.glob("model-*-of-*.safetensors")
    return any((folder / name).exists() for name in _ENTRIES) or any(shards)


def describe_hf(folder: Path) -> Description:
    path = folder / "config.json"
    return Description(
        folder, "hf", spec_from_config(read_settings(path), path), Assets.read(folder)
    )


def open_hf(description: Description, spec: ModelSpec) -> BlockSource:
    """The weights in the table layout of `spec`. As a grid, each cell is its first copy."""
    stored = _read_headers(description.folder)
    key_of = newer_key if any(key.startswith("model.") for key in stored) else released_key
    expected = {key_of(name, spec): shape for name, shape in hf_shapes(spec).items()}
    check_tensors(stored, expected, description.folder, "config.json")
    return BlockSource(replace(description, spec=spec), _blocks(stored, spec, key_of))


def create_hf(folder: Path, spec: ModelSpec, dtypes: Mapping[str, torch.dtype]) -> Blocks:
    """Write the headers and the index, and return where the values belong."""
    shards: list[dict[str, tuple[Shape, torch.dtype]]] = []
    filled = 0
    for name, shape in hf_shapes(spec).items():
        size = prod(shape) * dtypes[name].itemsize
        if not shards or filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][released_key(name, spec)] = (shape, dtypes[name])
        filled += size

    stored: dict[str, Region] = {}
    for number, shard in enumerate(shards, start=1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        stored |= create_safetensors(folder / f"model{part}.safetensors", shard)
    if len(shards) > 1:
        index = {
            "metadata": {
                "total_parameters": sum(region.span for region in stored.values()),
                "total_size": sum(region.end - region.offset for region in stored.values()),
            },
            "weight_map": {key: stored[key].path.name for key in sorted(stored)},
        }
        (folder / f"model.safetensors{_INDEX}").write_bytes(settings_bytes(index))
    return _blocks(stored, spec, released_key)


def hf_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Each tensor's shape in the files, under its own name."""
    shapes = tensor_shapes(spec.with_tables("rows"))
    return shapes | {name: (shapes[name][0], prod(shapes[name][1:])) for name in TILE_TABLES}


def _read_headers(folder: Path) -> dict[str, Region]:
    entry = next((folder / name for name in _ENTRIES if (folder / name).exists()), None)
    if entry is None:
        raise CheckpointError(
            f"{folder} has neither model.safetensors nor model.safetensors{_INDEX}. "
            "Download the weights into it."
        )
    read = read_safetensors if "safetensors" in entry.name else read_torch_file
    if not entry.name.endswith(_INDEX):
        return read(entry)
    weight_map = read_settings(entry).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{entry} has no weight_map. Download it again.")
    stored: dict[str, Region] = {}
    for file in sorted(set(weight_map.values())):
        for key, region in read(folder / file).items():
            if stored.setdefault(key, region) is not region:
                raise CheckpointError(
                    f"{key} is in both {stored[key].path} and {region.path}. "
                    "These shards come from different saves: download them again."
                )
    return stored


def _blocks(
    stored: Mapping[str, Region], spec: ModelSpec, key_of: Callable[[str, ModelSpec], str]
) -> Blocks:
    blocks: dict[str, list[Block]] = {}
    rows_shapes = tensor_shapes(spec.with_tables("rows"))
    for name, shape in rows_shapes.items():
        region = stored[key_of(name, spec)]
        if name in TILE_TABLES:
            region = region.unflattened(shape)
        if name in TILE_TABLES and spec.vision.table_layout == "grid":
            blocks[name] = [
                Block(cell_box(*cell, shape), tuple(region[cell_box(*s, shape)] for s in slots))
                for cell, slots in slots_of_cells(spec.vision.max_tiles).items()
            ]
        else:
            blocks[name] = [Block(whole_box(shape), (region,))]
    return blocks
