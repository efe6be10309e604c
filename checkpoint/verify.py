"""Reading a whole checkpoint to find damage that its headers do not show."""

from collections.abc import Callable, Sequence

import torch

from checkpoint.errors import CheckpointError
from checkpoint.formats.native import CHECKLIST, verify_checklist
from checkpoint.source import SegmentSource, Source
from checkpoint.storage.regions import Segment
from checkpoint.storage.torch_file import verify_torch_file
from tiletune.distributed.collectives import all_or_none, rank_and_size
from tiletune.distributed.shards import full_slices
from tiletune.models.registry import tensor_shapes


def verify(source: Source, progress: Callable[[int], None] | None = None) -> bool:
    """Collective. Raises on damage, and returns whether the format had checksums to compare."""
    description = source.description
    rank, size = rank_and_size()
    segments = source.segments if isinstance(source, SegmentSource) else {}
    files = {copy.path for parts in segments.values() for part in parts for copy in part.copies}
    archives = sorted(path for path in files if path.suffix != ".safetensors")
    with all_or_none():
        for name in description.assets.files:
            if name.endswith(".json"):
                description.assets.settings(name)
        for path in archives[rank::size]:
            verify_torch_file(path)
        if description.format == "meta" and (description.folder / CHECKLIST).exists():
            verify_checklist(description.folder, slice(rank, None, size))
        for index, (name, shape) in enumerate(tensor_shapes(description.spec).items()):
            if index % size == rank:
                extremes = source.read(name, full_slices(shape)).aminmax()
                if not all(value.isfinite() for value in extremes):
                    raise CheckpointError(
                        f"{name} in {description.folder} holds NaN or infinity. "
                        "Copy the checkpoint again, or go back to an earlier one."
                    )
                _check_copies(name, segments.get(name, ()))
            if progress is not None:
                progress(index + 1)
    return bool(archives) or description.format == "dcp"  # open_source verified DCP's checksums


def _check_copies(name: str, segments: Sequence[Segment]) -> None:
    for first, *others in (segment.copies for segment in segments if len(segment.copies) > 1):
        values = first.read()
        for other in others:
            if not torch.equal(values, other.read()):
                raise CheckpointError(
                    f"{name} differs between {first.path} and {other.path}, which should both hold "
                    "all of it. Use shards from one save."
                )
