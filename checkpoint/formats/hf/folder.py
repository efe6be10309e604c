"""Hugging Face folders: config.json, and weights in one file or in shards with an index."""

from collections.abc import Mapping
from math import prod
from pathlib import Path

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.keys import EMBEDDING, HEAD
from checkpoint.quantization.bitsandbytes_folder import FourBitSource, is_four_bit, pop_quantized
from checkpoint.source import Description, Source
from checkpoint.spec import ModelSpec
from checkpoint.storage.files import read_settings, settings_bytes
from checkpoint.storage.regions import Region, Segments, check_tensors
from checkpoint.storage.safetensors_file import create_safetensors, read_safetensors
from checkpoint.storage.torch_file import read_torch_file
from tiletune.distributed.collectives import all_or_none
from tiletune.distributed.shards import Shape
from tiletune.models.registry import family_of, spec_from_config, tensor_shapes

SHARD_BYTES = 5_000_000_000
_COMPARED_ROWS = 4096
_INDEX = ".index.json"
# In the order in which transformers looks for them.
_ENTRIES = tuple(
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", _INDEX)
)


def has_hf_weights(folder: Path) -> bool:
    """Also true for an incomplete download, so that opening it reports what is missing."""
    shards = folder.glob("model-*-of-*.safetensors")
    return any((folder / name).exists() for name in _ENTRIES) or any(shards)


def describe_hf(folder: Path) -> Description:
    config, assets = read_settings(folder / "config.json"), Assets.read(folder)
    return Description(folder, "hf", spec_from_config(config, assets), assets)


def open_hf(description: Description) -> Source:
    """Collective."""
    spec, family = description.spec, family_of(description.spec)
    with all_or_none():
        stored, shapes = _read_headers(description.folder), hf_shapes(spec)
        packed = pop_quantized(stored) if is_four_bit(description) else {}
        known = zip(*(family.known_keys(name) for name in shapes), strict=True)
        spellings = [dict(zip(shapes, keys, strict=True)) for keys in known]
        keys = max(spellings, key=lambda keys: len(stored.keys() & keys.values()))
        expected = {keys[name]: shape for name, shape in shapes.items()}
        heads = stored.keys() & family.known_keys(HEAD) if spec.tied_head else ()
        tied = [stored.pop(key) for key in heads]
        check_tensors(stored, expected, description.folder, "config.json")
        for head in tied:
            _check_tied(head, stored[keys[EMBEDDING]])
    source = family.hf_source(description, {name: stored[key] for name, key in keys.items()})
    if is_four_bit(description):
        return FourBitSource(source, {n: packed[key] for n, key in keys.items() if key in packed})
    return source


def create_hf(folder: Path, spec: ModelSpec, dtypes: Mapping[str, torch.dtype]) -> Segments:
    """Write the headers and the index, and return where the values belong."""
    shards: list[dict[str, tuple[Shape, torch.dtype]]] = []
    family, filled = family_of(spec), 0
    for name, shape in hf_shapes(spec).items():
        size = prod(shape) * dtypes[name].itemsize
        if not shards or filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][family.file_key(name)] = (shape, dtypes[name])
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
    return family.hf_segments({n: stored[family.file_key(n)] for n in hf_shapes(spec)})


def hf_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Each tensor's shape in the files, by parameter name. Position tables are 2-D there."""
    family = family_of(spec)
    shapes = tensor_shapes(family.in_hf_layout())
    return shapes | {n: (shapes[n][0], prod(shapes[n][1:])) for n in family.hf_layout_tables}


def _check_tied(head: Region, embedding: Region) -> None:
    """Some tools save a tied head too. If it differs, runtimes disagree on which to use."""
    blocks = (
        (slice(row, row + _COMPARED_ROWS),) for row in range(0, head.shape[0], _COMPARED_ROWS)
    )
    if head.shape != embedding.shape or not all(
        torch.equal(head[rows].read(), embedding[rows].read()) for rows in blocks
    ):
        raise CheckpointError(
            f"{head.path} has an LM head that is not the embedding, though config.json ties "
            "them. Set tie_word_embeddings to false there."
        )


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
