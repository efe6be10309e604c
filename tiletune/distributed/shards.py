"""Which part of a tensor this rank holds."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Shard

from tiletune.distributed.collectives import rank_and_size

Shape = tuple[int, ...]
# One slice per dim, each with an explicit start and stop.
Slices = tuple[slice, ...]


def full_slices(shape: tuple[int, ...]) -> Slices:
    return tuple(slice(0, size) for size in shape)


def shape_of(slices: Slices) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in slices)


def overlap(first: Slices, second: Slices) -> Slices | None:
    pairs = zip(first, second, strict=True)
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return shared if all(span.start < span.stop for span in shared) else None


def relative_slices(inner: Slices, outer: Slices) -> Slices:
    """`inner`, relative to the offset of `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


@torch.no_grad()
def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, detached and sharing storage with `tensor`."""
    # Detach last: on a DTensor, it would run sharding propagation for each new shape.
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def as_shard(
    local: torch.Tensor, shape: Shape, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    """A DTensor of global `shape` from this rank's shard. The shards may be uneven."""
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


def sharded_like(tensor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """The inverse of local_tensor. Unlike an op on `tensor`, it needs no sharding propagation."""
    if not isinstance(tensor, DTensor):
        return local
    return as_shard(local, tuple(tensor.shape), tensor.device_mesh, tensor.placements)


def local_slices(tensor: torch.Tensor) -> Slices:
    """The slices of the global tensor that this rank holds, under FSDP's and TP's placements."""
    if not isinstance(tensor, DTensor):
        return full_slices(tuple(tensor.shape))
    return shard_slices(tuple(tensor.shape), tensor.device_mesh, tensor.placements)


def unique_slices(tensor: torch.Tensor) -> Slices:
    """The part of local_slices that no other rank gets. Replicas divide it along dim 0."""
    index, replicas = rank_and_size()
    rows, *rest = local_slices(tensor)
    count = rows.stop - rows.start
    if isinstance(tensor, DTensor):
        mesh, index, replicas = tensor.device_mesh, 0, 1
        for axis, placement in enumerate(tensor.placements):
            if placement.is_replicate():
                index = index * mesh.size(axis) + mesh.get_local_rank(axis)
                replicas *= mesh.size(axis)
        if 0 not in mesh.mesh:  # a sub-mesh is replicated, and only the copy with rank 0 counts
            count = 0
    start, stop = (rows.start + count * i // replicas for i in (index, index + 1))
    return (slice(start, stop), *rest)


def shard_slices(
    shape: tuple[int, ...], mesh: DeviceMesh, placements: Sequence[Placement]
) -> Slices:
    if any(placement.is_partial() for placement in placements):
        raise ValueError("A partial sum has no shard slices. Redistribute it first.")
    slices = list(full_slices(shape))
    sharded = [(axis, p) for axis, p in enumerate(placements) if hasattr(p, "dim")]
    # FSDP's strided shard cuts what TP has already cut, so it applies last.
    for axis, placement in sorted(sharded, key=lambda item: type(item[1]) is not Shard):
        span = slices[placement.dim]
        chunk = -(-(span.stop - span.start) // mesh.size(axis))
        start = min(span.start + chunk * mesh.get_local_rank(axis), span.stop)
        slices[placement.dim] = slice(start, min(start + chunk, span.stop))
    return tuple(slices)
