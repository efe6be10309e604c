"""torchtune's own format: the model's state dict in one file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from checkpoint.assets import Assets
from checkpoint.blocks import Blocks, BlockSource, check_tensors
from checkpoint.derived_assets import completed_assets
from checkpoint.errors import CheckpointError
from checkpoint.files import read_settings
from checkpoint.formats.hf_config import spec_from_config
from checkpoint.formats.meta_params import spec_from_params
from checkpoint.formats.native import (
    joined_blocks,
    native_dtype,
    native_shapes,
    whole_block,
    with_stored_geometry,
)
from checkpoint.formats.safetensors_file import read_safetensors
from checkpoint.formats.sidecar import read_sidecar, write_sidecar
from checkpoint.formats.torch_file import create_torch_file, read_torch_file
from checkpoint.formats.torchtune_keys import torchtune_key
from checkpoint.formats.torchtune_sizes import spec_from_shapes
from checkpoint.regions import Region
from checkpoint.source import Description
from checkpoint.spec import ModelSpec
from checkpoint.tensors import TILED_TABLE

_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_NOT_THE_MODEL = ("adapter", "recipe_state", "training_args", "optimizer", "scheduler", "rng_state")


def weight_files(folder: Path) -> list[Path]:
    """torchtune fixes no file name."""
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES)
    return [path for path in paths if not path.name.startswith((".", *_NOT_THE_MODEL))]


def describe_torchtune(folder: Path) -> Description:
    path, stored = _read_header(folder)
    spec = _stated_spec(folder) or spec_from_shapes(stored, path)
    key = torchtune_key(TILED_TABLE, spec)
    spec = with_stored_geometry(spec, key, stored.get(key))
    return Description(folder, "torchtune", spec, completed_assets(Assets.read(folder), spec))


def open_torchtune(description: Description) -> BlockSource:
    path, stored = _read_header(description.folder)
    spec = description.spec
    expected = {torchtune_key(name, spec): shape for name, shape in native_shapes(spec).items()}
    check_tensors(stored, expected, path, "its folder")
    return BlockSource(description, _blocks(stored, spec))


def create_torchtune(folder: Path, spec: ModelSpec, dtypes: Mapping[str, torch.dtype]) -> Blocks:
    """Write the sidecar and the pickle, and return where the values belong."""
    write_sidecar(folder, spec)
    tensors = {
        torchtune_key(name, spec): (shape, native_dtype(name, dtypes))
        for name, shape in native_shapes(spec).items()
    }
    return _blocks(create_torch_file(folder / "model.pt", tensors), spec)


def _read_header(folder: Path) -> tuple[Path, dict[str, Region]]:
    path, *others = weight_files(folder)
    if others:
        raise CheckpointError(
            f"{folder} holds both {path.name} and {others[0].name}. A torchtune checkpoint is one "
            "file, and Hugging Face shards need their model.safetensors.index.json."
        )
    stored = read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    if not any(key.startswith("encoder.clip.") for key in stored):
        raise CheckpointError(
            f"{path} does not have torchtune's keys. Hugging Face weights need config.json, and "
            "must be named model.safetensors or be listed in model.safetensors.index.json."
        )
    return path, stored


def _stated_spec(folder: Path) -> ModelSpec | None:
    """torchtune's checkpointer copies the settings of the checkpoint that it started from."""
    if spec := read_sidecar(folder):
        return spec
    if (path := folder / "config.json").exists():
        return replace(spec_from_config(read_settings(path), path), numerics="meta")
    if (path := folder / "params.json").exists():
        return spec_from_params(read_settings(path), path)
    return None


def _blocks(stored: Mapping[str, Region], spec: ModelSpec) -> Blocks:
    names = native_shapes(spec)
    blocks = {name: [whole_block(stored[torchtune_key(name, spec)])] for name in names}
    return joined_blocks(blocks, spec.text)
