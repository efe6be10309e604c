"""PyTorch's distributed checkpoint format, with a manifest and the assets beside it.

Tensors are stored under tiletune's parameter names. docs/resuming.md specifies the layout.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from checkpoint.assets.bundle import Assets
from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.index import INDEX
from checkpoint.formats.dcp.manifest import Manifest, check_file, read_manifest, verified_manifest
from checkpoint.formats.dcp.reader import DcpReader
from checkpoint.formats.dcp.writer import (
    ASSETS,
    DataFile,
    assign_writers,
    complete_folder,
    local_chunk,
)
from checkpoint.source import Description, Source
from tiletune.distributed.collectives import all_gather_objects, all_or_none, rank_and_size
from tiletune.distributed.shards import Shape, Slices, full_slices, local_tensor
from tiletune.models.registry import tensor_shapes

# A resumable checkpoint keeps the optimizer's tensors under this prefix.
STATE_PREFIX = "state."


@dataclass(frozen=True)
class _DcpSource:
    description: Description
    dtypes: Mapping[str, torch.dtype]
    reader: DcpReader

    def read(self, name: str, slices: Slices) -> torch.Tensor:
        return self.reader.read(name, slices)


def is_dcp(folder: Path) -> bool:
    """Also true for a damaged checkpoint, so that opening it reports the damage."""
    return (folder / INDEX).is_file() or any(folder.glob("*.distcp"))


def describe_dcp(folder: Path) -> Description:
    """Reads and checks only the manifest and the assets. Not collective."""
    manifest = read_manifest(folder)
    for name, record in manifest.files.items():
        if name.startswith(f"{ASSETS}/"):
            check_file(folder / name, record)
    return _description(folder, manifest)


def verify_dcp(folder: Path) -> None:
    """Collective if there is a process group. Raises unless every file is as it was written."""
    verified_manifest(folder)


def open_dcp(folder: Path) -> Source:
    """Collective if there is a process group, whose ranks share the work of verifying."""
    manifest = verified_manifest(folder)
    with all_or_none():
        reader = DcpReader(folder, manifest)
        weights = [name for name in reader.tensors if not name.startswith(STATE_PREFIX)]
        if any(".lora_" in name for name in weights):
            raise CheckpointError(
                f"{folder} is a checkpoint of a LoRA run. It holds only what the run trains, not "
                "a whole model. Resume the run to get its final/ and adapter/ folders."
            )
        shapes = tensor_shapes(manifest.spec)
        check_names(str(folder), weights, shapes)
        for name, shape in shapes.items():
            check_shape(f"{name} in {folder}", reader.tensors[name].shape, shape)
        return _DcpSource(_description(folder, manifest), manifest.dtypes, reader)


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Read every weight in full, after verifying the checksums. Not collective."""
    manifest = read_manifest(folder)
    for name, record in manifest.files.items():
        check_file(folder / name, record)
    reader = DcpReader(folder, manifest)
    return {
        name: reader.read(name, full_slices(stored.shape))
        for name, stored in reader.tensors.items()
        if not name.startswith(STATE_PREFIX)
    }


def write_dcp(
    folder: Path,
    tensors: Mapping[str, torch.Tensor],
    description: Description,
    dtypes: Mapping[str, torch.dtype],
    progress: Callable[[int], object] | None = None,
) -> None:
    """Collective. Write into the empty `folder`. `progress` gets the number of tensors done.

    Every rank looks up every tensor once, in the same order, so a lookup may run collectives.
    """
    shapes = tensor_shapes(description.spec)
    rank, ranks = rank_and_size()
    loads = [0] * ranks
    with ExitStack() as cleanup:
        with all_or_none():
            check_names(f"The model to be written to {folder}", list(tensors), shapes)
            file = cleanup.enter_context(closing(DataFile(folder, rank)))
        for done, (name, shape) in enumerate(shapes.items(), start=1):
            with all_or_none():
                tensor = tensors[name]
                check_shape(name, tuple(tensor.shape), shape)
                local = local_tensor(tensor)
                chunk = local_chunk(name, tensor, local)._replace(dtype=dtypes[name])
            writer = assign_writers(all_gather_objects([chunk]), loads)[chunk]
            with all_or_none():
                if writer == rank:
                    file.append(chunk, local)
                if progress is not None:
                    progress(done)
            del tensor, local  # or they would outlive the next lookup
        with all_or_none():
            written = file.finish()
    manifest = Manifest(description.spec, {name: dtypes[name] for name in shapes})
    complete_folder(folder, [written], manifest, description.assets)


def check_names(holder: str, found: Collection[str], expected: Collection[str]) -> None:
    for verb, names in (
        ("lacks", set(expected).difference(found)),
        ("has the unexpected tensor", set(found).difference(expected)),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise CheckpointError(
                f"{holder} {verb} {min(names)}{more}. It belongs to another model or run."
            )


def check_shape(label: str, found: Shape, expected: Shape) -> None:
    if found != expected:
        raise CheckpointError(
            f"{label} has shape {found} instead of {expected}. It belongs to another model."
        )


def _description(folder: Path, manifest: Manifest) -> Description:
    return Description(folder, "dcp", manifest.spec, Assets.read(folder / ASSETS))
