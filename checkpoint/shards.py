"""Which part of a tensor this rank holds."""

import torch
from torch.distributed.tensor import DTensor, Shard

# One slice per dim, each with an explicit start and stop.
Box = tuple[slice, ...]


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, detached and sharing storage with `tensor`."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def local_box(tensor: torch.Tensor) -> Box:
    """Where local_part lies in the whole, for the placements that FSDP and TP give parameters."""
    box = list(whole_box(tuple(tensor.shape)))
    if not isinstance(tensor, DTensor):
        return tuple(box)
    mesh = tensor.device_mesh
    sharded = [(axis, p) for axis, p in enumerate(tensor.placements) if hasattr(p, "dim")]
    # FSDP's strided shard cuts what TP has already cut, so it applies last.
    for axis, placement in sorted(sharded, key=lambda item: type(item[1]) is not Shard):
        span = box[placement.dim]
        chunk = -(-(span.stop - span.start) // mesh.size(axis))
        start = min(span.start + chunk * mesh.get_local_rank(axis), span.stop)
        box[placement.dim] = slice(start, min(start + chunk, span.stop))
    return tuple(box)
