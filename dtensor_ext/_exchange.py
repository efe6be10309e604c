"""The window exchange: each rank names the indices it wants, and receives only those it lacks.

Every rank works out the same transfers from shapes alone, so no sizes are sent. Data moves along
one mesh dim at a time, in the mesh's own process groups, with one all-to-all for all windows.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from dtensor_ext._layout import Box, Coordinate, Layout, box_shape, coordinates, overlaps, rank_at
from dtensor_ext._torch_internals import all_to_all, sharded_dim


class Window(NamedTuple):
    """What each rank holds of one tensor, and what it wants of it."""

    held: tuple[Box, ...]
    wanted: tuple[Box, ...]
    sharded: tuple[bool, ...]  # per mesh dim. Nothing crosses a Replicate or a Partial one.

    @staticmethod
    def onto(layout: Layout, wanted: Sequence[Box]) -> "Window":
        sharded = tuple(sharded_dim(placement) is not None for placement in layout.placements)
        return Window(layout.boxes, tuple(wanted), sharded)

    def is_slice(self) -> bool:
        """Whether on every rank the window is a view of the shard."""
        return all(map(_slice_of, self.held, self.wanted))


class _Slab(NamedTuple):
    """A rectangular part of one rank's shard."""

    window: int
    owner: Coordinate
    start: tuple[int, ...]
    shape: tuple[int, ...]


class _Hop(NamedTuple):
    mesh_dim: int
    send: list[list[_Slab]]  # per peer
    receive: list[list[_Slab]]


class _Plan(NamedTuple):
    hops: list[_Hop]
    parts: list[dict[_Slab, tuple[int, ...]]]  # per window: its slabs, and where each goes


def fetch(mesh: DeviceMesh, shards: Sequence[Tensor], windows: Sequence[Window]) -> list[Tensor]:
    """This rank's window of each tensor, which may be a view of its shard. One dtype for all."""
    me = tuple(mesh.get_coordinate() or ())
    plan = _plan(mesh.shape, me, tuple(windows))
    arrived: dict[_Slab, Tensor] = {}

    def read(slab: _Slab) -> Tensor:
        if slab.owner == me:
            return _narrow(shards[slab.window], slab.start, slab.shape)
        return arrived[slab]

    for hop in plan.hops:
        outgoing = [[read(slab) for slab in slabs] for slabs in hop.send]
        arrived |= _swap(outgoing, hop.receive, shards[0], mesh.get_group(hop.mesh_dim))

    rank = rank_at(me, mesh.shape)
    results = []
    for shard, window, parts in zip(shards, windows, plan.parts, strict=True):
        shape = box_shape(window.wanted[rank])
        if view := _slice_of(window.held[rank], window.wanted[rank]):
            fits = all(size <= limit for size, limit in zip(shape, shard.shape, strict=True))
            results.append(_narrow(shard, *view) if fits else shard.new_empty(shape))
            continue
        results.append(shard.new_empty(shape))
        for slab, start in parts.items():
            _narrow(results[-1], start, slab.shape).copy_(read(slab))
    return results


def my_box(mesh: DeviceMesh, boxes: Sequence[Box]) -> Box:
    return boxes[rank_at(mesh.get_coordinate() or (), mesh.shape)]


def copy_common(target: Tensor, target_box: Box, source: Tensor, source_box: Box) -> None:
    """Copy the indices that two local tensors both stand for."""
    for source_start, target_start, shape in _common_blocks(source_box, target_box):
        _narrow(target, target_start, shape).copy_(_narrow(source, source_start, shape))


def _common_blocks(first: Box, second: Box) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Each rectangle of common indices: its start in `first`, in `second`, and its shape."""
    for stretches in product(*map(overlaps, first, second)):
        yield tuple(tuple(stretch[field] for stretch in stretches) for field in range(3))


def _narrow(tensor: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(shape):
        if size != tensor.size(dim):
            tensor = tensor.narrow(dim, start[dim], size)
    return tensor


def _slice_of(held: Box, wanted: Box) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The start and shape of `wanted` in the shard, if it is one block of it."""
    shape = box_shape(wanted)
    if not prod(shape):
        return (0,) * len(shape), shape
    start = []
    for have, want, size in zip(held, wanted, shape, strict=True):
        common = list(overlaps(have, want))
        if sum(count for _, _, count in common) != size:
            return None
        if common[-1][0] + common[-1][2] - common[0][0] != size:
            return None
        start.append(common[0][0])
    return tuple(start), shape


def _swap(
    outgoing: list[list[Tensor]], incoming: list[list[_Slab]], like: Tensor, group: ProcessGroup
) -> dict[_Slab, Tensor]:
    sent = [block for blocks in outgoing for block in blocks]
    buffer = like.new_empty(sum(block.numel() for block in sent))
    offset = 0
    for block in sent:
        buffer.narrow(0, offset, block.numel()).view(block.shape).copy_(block)
        offset += block.numel()

    # As bytes, because backends support only some dtypes.
    width = like.element_size()
    received = all_to_all(
        buffer.view(torch.uint8),
        [width * sum(prod(slab.shape) for slab in slabs) for slabs in incoming],
        [width * sum(block.numel() for block in blocks) for blocks in outgoing],
        group,
    )
    slabs = [slab for slabs in incoming for slab in slabs]
    if not slabs:
        return {}
    blocks = received.view(like.dtype).split([prod(slab.shape) for slab in slabs])
    return {slab: block.view(slab.shape) for slab, block in zip(slabs, blocks, strict=True)}


@lru_cache(maxsize=1024)
def _plan(mesh_shape: tuple[int, ...], me: Coordinate, windows: tuple[Window, ...]) -> _Plan:
    def slabs(index: int, owner: Coordinate, reader: Coordinate) -> dict[_Slab, tuple[int, ...]]:
        held, wanted, sharded = windows[index]
        if any(a != b and not cut for a, b, cut in zip(owner, reader, sharded, strict=True)):
            return {}
        blocks = _common_blocks(
            held[rank_at(owner, mesh_shape)], wanted[rank_at(reader, mesh_shape)]
        )
        return {_Slab(index, owner, source, shape): target for source, target, shape in blocks}

    def crossing(m: int, sender: int, receiver: int) -> list[_Slab]:
        # Before hop m, a slab sits at its reader's first m coordinates and its owner's others.
        # One that several readers want crosses once.
        if sender == receiver:
            return []
        found: dict[_Slab, tuple[int, ...]] = {}
        for head in coordinates(mesh_shape[:m]):
            for tail in coordinates(mesh_shape[m + 1 :]):
                for index in range(len(windows)):
                    found |= slabs(index, (*head, sender, *me[m + 1 :]), (*me[:m], receiver, *tail))
        return list(found)

    hops = []
    for m, size in enumerate(mesh_shape):
        peers = range(size)
        # The whole group must agree on whether to call, so look at every pair in it.
        if any(window.sharded[m] for window in windows) and any(
            crossing(m, sender, receiver) for sender in peers for receiver in peers
        ):
            send = [crossing(m, me[m], peer) for peer in peers]
            hops.append(_Hop(m, send, [crossing(m, peer, me[m]) for peer in peers]))

    parts: list[dict[_Slab, tuple[int, ...]]] = [{} for _ in windows]
    for index, owner in product(range(len(windows)), coordinates(mesh_shape)):
        parts[index] |= slabs(index, owner, me)
    return _Plan(hops, parts)
