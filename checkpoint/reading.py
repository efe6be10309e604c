"""Opening a checkpoint of any format, from a folder or the hub."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch

from checkpoint.agreement import all_or_none
from checkpoint.blocks import BlockSource
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp import describe_dcp, is_dcp, open_dcp
from checkpoint.formats.hf import describe_hf, has_hf_weights, open_hf
from checkpoint.formats.meta import describe_meta, open_meta, shard_files
from checkpoint.formats.torchtune import describe_torchtune, open_torchtune, weight_files
from checkpoint.locations import find_folder
from checkpoint.regions import raw_bytes
from checkpoint.source import Description, Format, Source
from checkpoint.table_layouts import rows_fit_grid, unused_cells_are_zero
from checkpoint.tensors import tensor_shapes

_DESCRIBE = {
    "hf": describe_hf,
    "meta": describe_meta,
    "torchtune": describe_torchtune,
    "dcp": describe_dcp,
}
_SAMPLED_VALUES = 32


def detect_format(folder: Path) -> Format | None:
    """By the weights if there are any, because settings travel from one format to the next."""
    if is_dcp(folder):
        return "dcp"
    if has_hf_weights(folder):
        return "hf"
    if shard_files(folder):
        return "meta"
    if weight_files(folder):
        return "torchtune"
    if (folder / "params.json").exists():
        return "meta"
    return "hf" if (folder / "config.json").exists() else None


def describe(location: str) -> Description:
    """Reads no weights and needs no other rank. Only open_source settles the table layout."""
    return _describe(find_folder(location, weights=False))


def open_source(location: str) -> Source:
    """Collective if there is a process group."""
    with all_or_none():
        description = _describe(find_folder(location, weights=True))
    if description.format == "dcp":
        return open_dcp(description.folder)
    if description.format == "hf":
        return _open_hf(description)
    with all_or_none():
        source = (open_meta if description.format == "meta" else open_torchtune)(description)
    spec = description.spec.with_tables("grid", all_cells_known=not unused_cells_are_zero(source))
    return BlockSource(replace(description, spec=spec), source.blocks)


def weights_fingerprint(source: Source) -> str:
    """Tells models apart by a few values of every tensor. It is not a checksum."""
    spec = source.description.spec
    digest = hashlib.sha256(json.dumps(spec.to_json(), sort_keys=True).encode())
    for name, (*leading, last) in tensor_shapes(spec).items():
        count = min(last, _SAMPLED_VALUES)
        for halves in range(3):  # the start, the middle and the end
            rows = [(size - 1) * halves // 2 for size in leading]
            start = (last - count) * halves // 2
            box = (*(slice(row, row + 1) for row in rows), slice(start, start + count))
            digest.update(raw_bytes(source.read(name, box).to(torch.float64).contiguous()))
    return digest.hexdigest()[:32]


def _describe(folder: Path) -> Description:
    try:
        format = detect_format(folder)
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}.") from error
    if format is None:
        raise CheckpointError(
            f"{folder} holds no checkpoint. Give a folder with config.json (Hugging Face), "
            "params.json (Meta), a torchtune state dict or .distcp files, or a run's output_dir."
        )
    return _DESCRIBE[format](folder)


def _open_hf(description: Description) -> Source:
    with all_or_none():
        rows = open_hf(description, description.spec.with_tables("rows"))
        grid = open_hf(description, description.spec.with_tables("grid"))
    return grid if rows_fit_grid(rows) else rows
