"""Converts a checkpoint, one tensor at a time, with the trainer's load and export code."""

import glob
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.tensor import DeviceMesh, Shard

from checkpoint.assets.bundle import ASSET_NAMES
from checkpoint.errors import CheckpointError
from checkpoint.export import LazyTensors, save_checkpoint
from checkpoint.formats.dcp.folder import is_dcp
from checkpoint.formats.dcp.index import INDEX
from checkpoint.formats.dcp.manifest import MANIFEST
from checkpoint.formats.dcp.writer import ASSETS
from checkpoint.formats.gguf.layout import DECODER_FILE, ENCODER_FILE
from checkpoint.formats.native import CHECKLIST, SIDECAR, weight_files
from checkpoint.load import load_weights
from checkpoint.open import describe, detect_format
from checkpoint.scale_factor import opened_at
from checkpoint.source import Format, Source
from checkpoint.spec import ModelSpec, Numerics
from tiletune.distributed.collectives import all_or_none, rank_and_size
from tiletune.distributed.shards import as_shard, full_slices, shape_of, shard_slices
from tiletune.models.registry import family_of, tensor_shapes

_OWN_FILES = (
    *ASSET_NAMES,
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("consolidated.pth", "consolidated.[0-9][0-9].pth", "params.json", CHECKLIST, SIDECAR),
    *("*.distcp", INDEX, MANIFEST),
)


def convert(
    source: Source,
    destination: Path,
    format: Format,
    *,
    tile_size: int | None = None,
    max_tiles: int | None = None,
    max_pixels: int | None = None,
    scale_factor: int | None = None,
    resize: str | None = None,
    dtype: torch.dtype | None = None,
    q8_0: bool = False,
    numerics: Numerics | None = None,
    average_rows: bool = False,
    meta_shards: int | None = None,
    overwrite: bool = False,
    progress: Callable[[int], None] | None = None,
) -> ModelSpec:
    """Collective if there is a process group. Each rank then converts a shard of every tensor."""
    with all_or_none():
        check_destination(destination, source.description.folder, overwrite)
        replaced = [glob.escape(path.name) for path in destination.glob("*")]  # checked just above
    source = family_of(source.description.spec).compacted(source, lossy=average_rows)
    source = opened_at(source, scale_factor)
    spec = source.description.spec.resized(tile_size, max_tiles, numerics, max_pixels)
    dtypes = {name: dtype or stored for name, stored in source.dtypes.items()}
    shapes, stored_shapes = tensor_shapes(spec), tensor_shapes(source.description.spec)
    _, size = rank_and_size()
    mesh = DeviceMesh("cpu", list(range(size))) if size > 1 else None

    def load(name: str) -> torch.Tensor:
        shape, is_resized = shapes[name], shapes[name] != stored_shapes[name]
        slices = full_slices(shape) if mesh is None else shard_slices(shape, mesh, [Shard(0)])
        if is_resized or 0 in shape_of(slices):
            local = torch.empty(shape_of(slices), dtype=dtypes[name])
        else:
            local = source.read(name, slices)
        tensor = local if mesh is None else as_shard(local, shape, mesh, [Shard(0)])
        if is_resized:
            load_weights(source, spec, {name: tensor}, resize=resize)
        return tensor

    save_checkpoint(
        LazyTensors(dtypes, load),
        replace(source.description, spec=spec),
        dtypes,
        destination,
        format,
        overwrite=overwrite,
        progress=progress,
        meta_shards=meta_shards,
        q8_0=q8_0,
        superseded=replaced,
    )
    return spec


def check_destination(destination: Path, source: Path, overwrite: bool) -> None:
    """--overwrite deletes the whole folder, so refuse one that holds more than a checkpoint."""
    if source.resolve().is_relative_to(destination.resolve()):
        raise CheckpointError(
            f"Writing to {destination} would delete the source, {source}. Choose another folder."
        )
    if destination.is_file():
        raise CheckpointError(f"{destination} is a file. Give the name of a new folder.")
    if not destination.is_dir() or not any(destination.iterdir()):
        return
    if not overwrite:
        raise CheckpointError(
            f"{destination} already exists. Choose another folder, or pass --overwrite."
        )
    if {path.name for path in destination.iterdir()} == {DECODER_FILE, ENCODER_FILE}:
        return
    if not _is_checkpoint(destination):
        raise CheckpointError(
            f"{destination} is not a checkpoint, and --overwrite would delete all that is in it. "
            "Choose another folder, or remove this one yourself."
        )
    if foreign := _foreign_entries(destination):
        more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
        raise CheckpointError(
            f"--overwrite would delete {foreign[0]}{more}, which no checkpoint needs. "
            "Move that out of the folder, or choose another one."
        )


def _foreign_entries(folder: Path) -> list[Path]:
    """The entries that do not belong to the checkpoint."""
    own = set(weight_files(folder)[:1] if detect_format(folder) == "torchtune" else ())
    own.update(path for pattern in _OWN_FILES for path in folder.glob(pattern) if path.is_file())
    entries = set(folder.iterdir())
    if is_dcp(folder) and (folder / ASSETS).is_dir():
        own.update((folder / ASSETS, *(folder / ASSETS / name for name in ASSET_NAMES)))
        entries.update((folder / ASSETS).iterdir())
    return sorted(entries - own)


def _is_checkpoint(folder: Path) -> bool:
    try:
        return describe(str(folder)).folder == folder  # a run's folder resolves to a subfolder
    except CheckpointError:
        return False
